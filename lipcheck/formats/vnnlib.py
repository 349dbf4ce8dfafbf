"""The input region of a VNN-LIB property, and the smallest box around it.

The `vnnlib` package parses only version 2 of the language, and published properties are in version 1.
"""

from __future__ import annotations

import gzip
import itertools
import math
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import localcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lipcheck.errors import UsageError
from lipcheck.formats.detect import GZIP, decoded
from lipcheck.formats.polytopes import Polytopes, sparse
from lipcheck.formats.smtlib import ARITHMETIC, NUMBER, SExpression, add, commands, linear, split

MOST_BYTES = 2**25
MOST_LIMITS = 5_000_000
"""In all the boxes together, once the unions are multiplied out."""
_SPELT = {"==": "=", "!=": "distinct"}
_OPPOSITE = {"<=": ">", "<": ">=", ">=": "<", ">": "<=", "=": "distinct", "distinct": "="}
_IGNORED = ("set-logic", "set-info", "set-option", "vnnlib-version", "check-sat", "get-model", "exit")
_NUMBERED = re.compile(r"[XxYy](_[0-9]{1,9})+")
_FREE = (-math.inf, math.inf)

BoxLimits = dict[str | int, tuple[float, float]]
"""A box, by the inputs that it limits. A number as a key stands for a further condition, in `cuts`."""


@dataclass(frozen=True, eq=False)
class Hull:
    lo: Tensor
    hi: Tensor
    """Finite float64 vectors, with the inputs laid end to end. Each limit is the nearest float64."""
    is_box: bool
    """Whether the hull is the region."""
    notices: tuple[str, ...]
    """How the hull is larger than the property's own region."""
    region: Polytopes


def read_vnnlib(path: Path) -> Hull:
    """Conditions on outputs say what is to be verified there, and play no part."""
    try:
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP) else file).read(
                MOST_BYTES + 1
            )
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is past the limit of {MOST_BYTES:,} bytes")
        with localcontext(ARITHMETIC):
            return _Property(commands(decoded(data))).hull(path.name)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(
            f"{path} gives no range as a VNN-LIB property: {error}. Mend it, or give an .npz with lo and hi."
        ) from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


class _Property:
    def __init__(self, forms: Iterable[SExpression]) -> None:
        self.inputs: dict[str, None] = {}
        self.outputs: set[str] = set()
        self.variables: set[str] = set()
        self.cuts: list[tuple[dict[str, float], float, bool]] = []
        """Coefficients, a constant and `either_side`, as in `Polytopes`."""
        self.work, self.relaxed, self.networks = 0, False, 0
        self.common: BoxLimits = {}
        unions = []
        for command in forms:
            match split(command):
                case "assert", [condition]:
                    if len(region := self._region(condition, negated=False)) != 1:
                        unions.append(region)
                    elif not _narrowed(self.common, region[0]):
                        unions.append([])
                case ("declare-const", [str(name), "Real"]) | ("declare-fun", [str(name), [], "Real"]):
                    self._declare(name, name[0].upper() if _NUMBERED.fullmatch(name) else "")
                case "declare-network", [_, *parts] if not self.inputs:
                    self._declare_network(parts)
                case head, _ if head not in _IGNORED:
                    raise ValueError(f"the {head[:20]!r} on line {command.line} is not understood")
        self.boxes = self._all(unions)

    def _declare(self, name: str, role: str) -> None:
        self.variables.add(name)
        if role == "X":
            self.inputs[name] = None
        elif role == "Y":
            self.outputs.add(name)

    def _declare_network(self, parts: list[SExpression | str]) -> None:
        self.networks += 1
        for head, (name, _, shape, *_) in map(split, parts):
            sizes = [int(size) for size in re.findall(r"[0-9]+", str(shape))[:64]]
            self._spend(4 * (math.prod(sizes) + sum(sizes)))
            for index in itertools.product(*([str(i) for i in range(size)] for size in sizes)):
                entry = f"{name}[{','.join(index)}]" if index else str(name)
                self._declare(entry, "X" if head == "declare-input" else "Y")

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > MOST_LIMITS:
            raise ValueError(f"its boxes are past the limit of {MOST_LIMITS:,} entries")

    def _in_order(self) -> list[str]:
        if not self.inputs:
            raise ValueError("it declares no input, such as X_0")
        if self.networks:
            return list(self.inputs)
        numbered = {tuple(map(int, name.split("_")[1:])): name for name in self.inputs}
        count = math.prod(max(axis) + 1 for axis in zip(*numbered, strict=True))
        if not len(self.inputs) == len(numbered) == count:
            raise ValueError("its inputs are not numbered from X_0 without a gap")
        return [numbered[index] for index in sorted(numbered)]

    def hull(self, name: str) -> Hull:
        names = self._in_order()
        region = self._polytopes({each: place for place, each in enumerate(names)})
        lo, hi, count = region.los.amin(0), region.his.amax(0), len(region.los)
        for side, end in (("lower", lo), ("upper", hi)):
            if end.isinf().any():
                raise ValueError(f"it sets no {side} limit on {names[int(end.isinf().nonzero()[0])]}")
        fills = ((region.los == lo) & (region.his == hi)).all(1)
        fills[region.needs.indices()[0]] = False
        is_box = bool(fills.any())
        notices = {
            f"The range is the hull of the {count} boxes in {name}.": count > 1,
            f"The range is a hull: conditions of {name} on several inputs are left out.": self.relaxed,
        }
        return Hull(lo, hi, is_box, tuple(text for text in notices if notices[text] and not is_box), region)

    def _polytopes(self, places: dict[str, int]) -> Polytopes:
        self._spend(len(self.boxes) * (len(places) + sum(isinstance(key, int) for key in self.common)))
        ends = np.full((1 + len(self.boxes), len(places), 2), _FREE)
        needs: list[dict[int, float]] = []
        for row, box in zip(ends, [self.common, *self.boxes], strict=True):
            if limited := [key for key in box if isinstance(key, str)]:
                row[[places[key] for key in limited]] = [box[key] for key in limited]
            needs.append({key: 1.0 for key in box if isinstance(key, int)})
        los, his = np.maximum(ends[0, :, 0], ends[1:, :, 0]), np.minimum(ends[0, :, 1], ends[1:, :, 1])
        if not len(kept := np.flatnonzero((los <= his).all(1))):
            raise ValueError("its limits on the inputs contradict each other")
        return Polytopes(
            torch.from_numpy(los[kept]),
            torch.from_numpy(his[kept]),
            sparse([{places[key]: row[key] for key in row} for row, _, _ in self.cuts], len(places)),
            torch.tensor([constant for _, constant, _ in self.cuts], dtype=torch.float64),
            torch.tensor([either_side for _, _, either_side in self.cuts], dtype=torch.bool),
            sparse([needs[0] | needs[1 + each] for each in kept], len(self.cuts)),
        )

    def _region(self, form: SExpression | str, *, negated: bool) -> list[BoxLimits]:
        """Boxes whose union holds every input at which the condition can be met."""
        if form in ("true", "false"):
            return [{}] * ((form == "true") != negated)
        head, terms = split(form)
        assert isinstance(form, SExpression)
        parts: Iterable[list[BoxLimits]]
        if (relation := _SPELT.get(head, head)) in _OPPOSITE and len(terms) > 1:
            pairs = itertools.combinations(terms, 2) if relation == "distinct" else itertools.pairwise(terms)
            relation = _OPPOSITE[relation] if negated else relation
            if len(terms) == 2:
                return self._compared(relation, terms[0], terms[1], form.line)
            parts = (self._compared(relation, *pair, form.line) for pair in pairs)
        elif head == "not" and len(terms) == 1:
            return self._region(terms[0], negated=not negated)
        elif head in ("and", "or", "=>") and terms:
            premises = len(terms) - 1 if head == "=>" else 0
            parts = (self._region(term, negated=negated != (i < premises)) for i, term in enumerate(terms))
        else:
            raise ValueError(f"the {head[:20]!r} on line {form.line} is not understood")
        if (head in ("or", "=>")) == negated:
            return self._all(parts)
        return self._any(itertools.chain.from_iterable(parts))

    def _all(self, regions: Iterable[list[BoxLimits]]) -> list[BoxLimits]:
        common: BoxLimits = {}
        unions: list[list[BoxLimits]] = []
        for region in regions:
            if len(region) != 1:
                unions.append(region)
                continue
            self._spend(len(region[0]))
            if not _narrowed(common, region[0]):
                unions.append([])
        boxes = [common]
        for union in sorted(unions, key=len):
            # A box costs as much to keep as several limits do.
            size, more = (sum(len(box) + 4 for box in each) for each in (boxes, union))
            self._spend(len(union) * size + len(boxes) * more)
            pairs = ((dict(box), other) for box in boxes for other in union)
            boxes = [box for box, other in pairs if _narrowed(box, other)]
        return self._any(boxes) if len(boxes) > 1 else boxes

    def _any(self, boxes: Iterable[BoxLimits]) -> list[BoxLimits]:
        found: dict[int, list[BoxLimits]] = {}
        for box in boxes:
            self._spend(len(box) + 4)
            if box not in (alike := found.setdefault(hash(frozenset(box.items())), [])):
                alike.append(box)
        union = list(itertools.chain.from_iterable(found.values()))
        return union if all(union) else [{}]

    def _compared(
        self, relation: str, left: SExpression | str, right: SExpression | str, line: int
    ) -> list[BoxLimits]:
        # Nearly every line of a large property is a plain limit.
        plain = relation in ("<=", ">=") and isinstance(left, str) and left in self.inputs
        if plain and isinstance(right, str) and NUMBER.fullmatch(right):
            return [_limit(str(left), relation, float(right))]
        difference = add(linear(left, self.variables, line), linear(right, self.variables, line), -1)
        self._spend(len(difference) + 8)
        constant = ARITHMETIC.create_decimal(difference.pop(None, 0))
        factors = {name: factor for name, factor in difference.items() if name and factor}
        if not self.outputs.isdisjoint(factors):
            return [{}]
        known = constant.is_finite() and all(n in self.inputs and f.is_finite() for n, f in factors.items())
        if known and not factors:
            holds = "<" if constant < 0 else ">" if constant else "="
            return [{}] * (holds != "=" if relation == "distinct" else holds in relation)
        box: BoxLimits = {}
        if known and len(factors) == 1 and relation != "distinct":
            ((name, factor),) = factors.items()
            turned = relation if factor > 0 else relation.translate(str.maketrans("<>", "><"))
            box = _limit(name, turned, float(-constant / factor))
            if "=" in relation:
                return [box]
        self.relaxed |= not box
        sign = -1.0 if ">" in relation else 1.0
        if known and relation != "=":
            row = {name: sign * float(factor) for name, factor in factors.items()}
            self.cuts.append((row, sign * float(constant), relation == "distinct"))
        else:
            self.cuts.append(({}, math.nan, False))
        return [box | {len(self.cuts) - 1: _FREE}]


def _limit(name: str, relation: str, edge: float) -> BoxLimits:
    if not math.isfinite(edge):
        raise ValueError(f"a limit on {name} is too large for a float")
    edge += 0.0
    return {name: (-math.inf if "<" in relation else edge, math.inf if ">" in relation else edge)}


def _narrowed(box: BoxLimits, other: BoxLimits) -> bool:
    """Cuts `box` down to `other`, and says whether anything is left."""
    for key, ends in other.items():
        if (held := box.setdefault(key, ends)) is not ends:
            lo, hi = box[key] = max(held[0], ends[0]), min(held[1], ends[1])
            if lo > hi:
                return False
    return True
