"""A VNN-LIB property: the whole of it, or its input region and the smallest box around that.

The `vnnlib` package parses only version 2 of the language, and published properties are in version 1.
"""

from __future__ import annotations

import gzip
import hashlib
import itertools
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal, localcontext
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


@dataclass(frozen=True)
class Declared:
    """A tensor of version 2. `node` is its name in the model, if the file gives one."""

    is_input: bool
    name: str
    shape: tuple[int, ...]
    node: str | None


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
    declared: tuple[Declared, ...]


@dataclass(frozen=True, eq=False)
class Property:
    """What must not happen: a union of cases, each a box of inputs with some conditions.

    A condition is `weights . v[index] + constant >= 0`, or above 0 where it is strict. v is the outputs and
    then the inputs. Each number is the nearest float64.
    """

    lo: Tensor
    hi: Tensor
    """(cases, inputs)."""
    index: Tensor
    weights: Tensor
    """(cases, conditions, terms). Shorter cases repeat a condition."""
    constants: Tensor
    is_strict: Tensor
    outputs: int
    """How many the file declares."""
    digest: str
    declared: tuple[Declared, ...]


def read_vnnlib(path: Path) -> Hull:
    """Conditions on outputs say what is to be verified there, and play no part."""
    with _reading(path, "gives no range as a VNN-LIB property", ", or give an .npz with lo and hi") as data:
        return _Assertions(commands(decoded(data))).hull(path.name)


def read_property(path: Path) -> Property:
    with _reading(path, "cannot be checked as a VNN-LIB property", "") as data:
        return _WholeAssertions(commands(decoded(data))).whole(hashlib.sha256(data).hexdigest())


@contextmanager
def _reading(path: Path, failure: str, alternative: str) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP) else file).read(
                MOST_BYTES + 1
            )
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is past the limit of {MOST_BYTES:,} bytes")
        with localcontext(ARITHMETIC):
            yield data
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path} {failure}: {error}. Mend it{alternative}.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


class _Assertions:
    def __init__(self, forms: Iterable[SExpression]) -> None:
        self.inputs: dict[str, None] = {}
        self.outputs: dict[str, None] = {}
        self.declared: list[Declared] = []
        self.hidden: set[str] = set()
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
            self.outputs[name] = None
        elif role == "H":
            self.hidden.add(name)

    def _declare_network(self, parts: list[SExpression | str]) -> None:
        self.networks += 1
        for head, (name, _, shape, *node) in map(split, parts):
            sizes = [int(size) for size in re.findall(r"[0-9]+", str(shape))[:64]]
            if head in ("declare-input", "declare-output"):
                own = " ".join(map(str, node)).strip('"') or None
                self.declared.append(Declared(head == "declare-input", str(name), tuple(sizes), own))
            self._spend(4 * (math.prod(sizes) + sum(sizes)))
            for index in itertools.product(*([str(i) for i in range(size)] for size in sizes)):
                entry = f"{name}[{','.join(index)}]" if index else str(name)
                self._declare(entry, {"declare-input": "X", "declare-output": "Y"}.get(head, "H"))

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > MOST_LIMITS:
            raise ValueError(f"its boxes are past the limit of {MOST_LIMITS:,} entries")

    def _in_order(self, names: dict[str, None], what: str, first: str) -> list[str]:
        if not names:
            raise ValueError(f"it declares no {what}, such as {first}")
        if self.networks:
            return list(names)
        numbered = {tuple(map(int, name.split("_")[1:])): name for name in names}
        count = math.prod(max(axis) + 1 for axis in zip(*numbered, strict=True))
        if not len(names) == len(numbered) == count:
            raise ValueError(f"its {what}s are not numbered from {first} without a gap")
        return [numbered[index] for index in sorted(numbered)]

    def hull(self, name: str) -> Hull:
        region = self._polytopes()
        lo, hi, count = region.los.amin(0), region.his.amax(0), len(region.los)
        fills = ((region.los == lo) & (region.his == hi)).all(1)
        fills[region.needs.indices()[0]] = False
        is_box = bool(fills.any())
        notices = {
            f"The range is the hull of the {count} boxes in {name}.": count > 1,
            f"The range is a hull: conditions of {name} on several inputs are left out.": self.relaxed,
        }
        return Hull(
            lo,
            hi,
            is_box,
            tuple(text for text in notices if notices[text] and not is_box),
            region,
            tuple(each for each in self.declared if each.is_input),
        )

    def _cases(self) -> tuple[dict[str, int], Tensor, Tensor, list[list[int]]]:
        """The inputs' places. Then, for each box that holds anything, its ends and its further conditions."""
        names = self._in_order(self.inputs, "input", "X_0")
        places = {each: place for place, each in enumerate(names)}
        self._spend(len(self.boxes) * (len(places) + sum(isinstance(key, int) for key in self.common)))
        ends = np.full((1 + len(self.boxes), len(places), 2), _FREE)
        needs: list[list[int]] = []
        for row, box in zip(ends, [self.common, *self.boxes], strict=True):
            if limited := [key for key in box if isinstance(key, str)]:
                row[[places[key] for key in limited]] = [box[key] for key in limited]
            needs.append([key for key in box if isinstance(key, int)])
        los, his = np.maximum(ends[0, :, 0], ends[1:, :, 0]), np.minimum(ends[0, :, 1], ends[1:, :, 1])
        if not len(kept := np.flatnonzero((los <= his).all(1))):
            raise ValueError("its limits on the inputs contradict each other")
        for side, end in (("lower", los[kept]), ("upper", his[kept])):
            if np.isinf(end).any():
                raise ValueError(f"it sets no {side} limit on {names[np.isinf(end).any(0).argmax()]}")
        conditions = [sorted({*needs[0], *needs[1 + each]}) for each in kept]
        return places, torch.from_numpy(los[kept]), torch.from_numpy(his[kept]), conditions

    def _polytopes(self) -> Polytopes:
        places, los, his, needs = self._cases()
        return Polytopes(
            los,
            his,
            sparse([{places[key]: row[key] for key in row} for row, _, _ in self.cuts], len(places)),
            torch.tensor([constant for _, constant, _ in self.cuts], dtype=torch.float64),
            torch.tensor([either_side for _, _, either_side in self.cuts], dtype=torch.bool),
            sparse([dict.fromkeys(each, 1.0) for each in needs], len(self.cuts)),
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
        return self._further(relation, factors, constant, box, line)

    def _further(
        self, relation: str, factors: dict[str, Decimal], constant: Decimal, box: BoxLimits, line: int
    ) -> list[BoxLimits]:
        """For a comparison with 0 that `box` holds, but need not fill."""
        if any(name in self.outputs or name in self.hidden for name in factors):
            return [{}]
        known = constant.is_finite() and all(n in self.inputs and f.is_finite() for n, f in factors.items())
        self.relaxed |= not box
        sign = -1.0 if ">" in relation else 1.0
        if known and relation != "=":
            row = {name: sign * float(factor) for name, factor in factors.items()}
            self.cuts.append((row, sign * float(constant), relation == "distinct"))
        else:
            self.cuts.append(({}, math.nan, False))
        return [box | {len(self.cuts) - 1: _FREE}]


class _WholeAssertions(_Assertions):
    """Keeps the conditions on outputs too, and refuses any that it cannot keep exactly."""

    def __init__(self, forms: Iterable[SExpression]) -> None:
        self.conditions: dict[tuple[tuple[tuple[str, float], ...], float, bool], int] = {}
        super().__init__(forms)

    def _further(
        self, relation: str, factors: dict[str, Decimal], constant: Decimal, box: BoxLimits, line: int
    ) -> list[BoxLimits]:
        if others := [name for name in factors if name not in self.inputs and name not in self.outputs]:
            raise ValueError(f"{others[0][:20]} on line {line} is neither an input nor an output")
        if not all(each.is_finite() for each in (constant, *factors.values())):
            raise ValueError(f"the condition on line {line} is not linear")
        if not all(1e-100 < abs(each) < 1e100 for each in (constant, *factors.values()) if each):
            raise ValueError(f"a number on line {line} is outside 1e-100 to 1e100")

        def side(sign: float) -> BoxLimits:
            terms = tuple((name, sign * float(factors[name])) for name in sorted(factors))
            key = terms, sign * float(constant), "=" not in relation
            return {self.conditions.setdefault(key, len(self.conditions)): _FREE}

        if relation in ("=", "distinct"):
            return [side(1) | side(-1)] if relation == "=" else [side(1), side(-1)]
        return [box | side(1 if ">" in relation else -1)]

    def whole(self, digest: str) -> Property:
        (inputs, lo, hi, needs), outputs = self._cases(), self._in_order(self.outputs, "output", "Y_0")
        places = {name: place for place, name in enumerate([*outputs, *inputs])}
        rows = [*self.conditions, ((), 1.0, False)]  # The last always holds.
        most, terms = max(1, *map(len, needs)), max(1, *(len(row[0]) for row in rows))
        self._spend((len(needs) * most + len(rows)) * terms)
        chosen = torch.tensor([((each or [-1]) * most)[:most] for each in needs])
        padded = [
            [(places[name], weight) for name, weight in row] + [(0, 0.0)] * (terms - len(row))
            for row, _, _ in rows
        ]
        index, weights = torch.tensor(padded, dtype=torch.float64)[chosen].unbind(3)
        constants, is_strict = torch.tensor([row[1:] for row in rows], dtype=torch.float64)[chosen].unbind(2)
        return Property(
            lo,
            hi,
            index.long(),
            weights,
            constants,
            is_strict.bool(),
            len(outputs),
            digest,
            tuple(self.declared),
        )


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
