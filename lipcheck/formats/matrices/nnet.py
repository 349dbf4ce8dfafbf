"""The .nnet text format: a ReLU network, with limits and units for its inputs and units for its outputs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lipcheck.errors import ModelError, SettingError
from lipcheck.formats.detect import decoded
from lipcheck.formats.matrices.arrays import MOST_BYTES, Arrays, past_limit
from lipcheck.graph import Box, Const
from lipcheck.ops import Builder, Operand, activations

_FIELD = re.compile(r'[^\s,;"]+')
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_USUAL_REACH = 3.0
"""Of a normalised input that the header sets no limit for."""


class NNet(Arrays):
    def __init__(self, path: Path, units: str | None = None) -> None:
        """In `normalized` units the header plays no part."""
        if path.stat().st_size > MOST_BYTES:
            raise past_limit(path)
        self._lines = _LINE.findall(decoded(path.read_bytes()))
        self._place = -1
        self._rows = self._rows_with_fields()
        self._places: dict[str, list[int]] = {}
        try:
            sizes = self._sizes()
            self._row("the unused flag")
            self._limits = self._header(("the minimums", "the maximums"), sizes[0], 0)
            self._units = self._header(("the means", "the ranges"), sizes[0], sizes[-1])
            self._require_sound_header()
            arrays = {}
            for layer, (inputs, outputs) in enumerate(itertools.pairwise(sizes), 1):
                arrays[f"W{layer}"] = self._matrix(f"W{layer}", outputs, inputs)
                arrays[f"b{layer}"] = self._matrix(f"b{layer}", outputs, 1)[:, 0]
            if next(self._rows, None):
                raise ValueError("more numbers follow the last layer")
        except ValueError as error:
            raise ModelError(
                f"{path} is a truncated or damaged .nnet file: at line {self._place + 1}, {error}. "
                "Download or save it again, with commas between the numbers and points inside them."
            ) from error
        self._inputs, self._bare = sizes[0], units == "normalized"
        # As part of the last bias, the outputs' mean is rescaled with them, and the header can stay as it is.
        mean = 0.0 if self._bare or self._units is None else (self._units[0, -1] / self._units[1, -1]).item()
        self._added = {f"b{len(sizes) - 1}": mean}
        super().__init__(path, {name: array + self._added.get(name, 0.0) for name, array in arrays.items()})

    def around(self, builder: Builder, x: Operand, layers: Callable[[Operand], Operand]) -> Operand:
        """y = range * layers((clip(x) - mean) / range), each with the header's own numbers."""
        if self._bare:
            return layers(x)
        if self._limits is None:
            builder.assume("The file's minimums and maximums are all 0, which is read as no clipping.")
        else:
            builder.begin("clip inputs")
            x = builder.activation(activations.clip(*self._limits), x)
        if self._units is None:
            builder.assume("The file's means and ranges are all 0, which is read as no normalisation.")
            return layers(x)
        means, ranges = self._units
        builder.begin("normalise inputs")
        y = layers(builder.div(builder.sub(x, Const(means[:-1])), Const(ranges[:-1])))
        builder.begin("output units")
        return builder.mul(y, Const(ranges[-1]))

    def require_raw(self, region: Box) -> None:
        """Refuse a region that could be meant for the layers behind the header, as VNN-COMP's are."""
        lo, hi = region.lo.flatten(), region.hi.flatten()
        if not {len(lo), len(hi)} <= {1, self._inputs}:
            return  # It fits neither reading, and is refused for its shape.
        limits = torch.tensor([[-np.inf], [np.inf]]) if self._limits is None else self._limits
        if ((hi < limits[0]) | (lo > limits[1])).any():
            problem = "lies outside the limits in the header of"
        elif self._could_be_normalized(lo, hi, limits):
            problem = "fits both the raw and the normalized units of"
        else:
            return
        raise SettingError(
            f"The region {problem} {self.path}. Give --units normalized if it is for the layers behind the "
            "header, as VNN-COMP's properties are, or --units raw if it is for the inputs before clipping.",
            "units",
        )

    def _could_be_normalized(self, lo: Tensor, hi: Tensor, limits: Tensor) -> bool:
        """Whether the box's ends are no further from the normalised limits than they are wide."""
        if self._units is None:
            return False
        means, ranges = self._units[:, :-1]
        if not means.any() and (ranges == 1).all():
            return False
        ends = ((limits - means) / ranges).nan_to_num(posinf=_USUAL_REACH, neginf=-_USUAL_REACH)
        least, most = ends.aminmax(dim=0)
        slack = (most - least).clamp(min=1)
        box = torch.stack(torch.broadcast_tensors(lo, hi))
        is_near = box.isinf() | ((box >= least - slack) & (box <= most + slack))
        return bool(is_near.all() and box.isfinite().any())

    def save(self, replaced: Mapping[str, np.ndarray], destination: Path) -> None:
        """Comments, separators and every other number stay as they were."""
        lines = list(self._lines)
        for name, array in replaced.items():
            rows = array.reshape(len(array), -1) - self._added.get(name, 0.0)
            for place, row in zip(self._places[name], rows.tolist(), strict=True):
                gaps = _FIELD.split(lines[place], maxsplit=len(row))
                lines[place] = (
                    "".join(f"{gap}{value!r}" for gap, value in zip(gaps, row, strict=False)) + gaps[-1]
                )
        destination.write_bytes("".join(lines).encode())

    def _rows_with_fields(self) -> Iterator[list[str]]:
        for place, line in enumerate(self._lines):
            self._place = place
            if fields := _FIELD.findall(line.partition("//")[0]):
                yield fields

    def _row(self, what: str, *lengths: int) -> np.ndarray:
        if (fields := next(self._rows, None)) is None:
            raise ValueError(f"it ends before {what}")
        if lengths and len(fields) not in lengths:
            raise ValueError(f"{what} should have {lengths[0]} numbers, not {len(fields)}")
        return np.array(fields, dtype=np.float64)

    def _sizes(self) -> list[int]:
        """Published files may list more sizes than they have layers, and no reader looks at those."""
        layers, inputs, outputs, _ = self._row("the line of counts", 4)
        listed = self._row("the layer sizes")
        if not (layers.is_integer() and 0 < layers < len(listed)):
            raise ValueError(f"there are {len(listed)} sizes for {layers:g} layers")
        sizes = listed[: int(layers) + 1]
        if not all(size.is_integer() and size > 0 for size in sizes) or [inputs, outputs] != [
            *sizes[[0, -1]]
        ]:
            raise ValueError(f"the sizes do not lead from {inputs:g} inputs to {outputs:g} outputs")
        return [int(size) for size in sizes]

    def _header(self, names: tuple[str, str], inputs: int, outputs: int) -> torch.Tensor | None:
        """Two lines, with a number for each input, and one for all `outputs`. None if all are zeros."""
        rows = [self._row(name) for name in names]
        if not any(row.any() for row in rows):
            return None
        length = inputs + bool(outputs)
        for name, row in zip(names, rows, strict=True):
            if len(row) not in (length, inputs + outputs) or len(set(row[inputs:])) > 1:
                raise ValueError(f"{name} should be {length} numbers, not {len(row)}")
        return torch.from_numpy(np.stack([row[:length] for row in rows]))

    def _require_sound_header(self) -> None:
        if self._limits is not None:
            lo, hi = self._limits
            if not ((lo <= hi) & (lo < np.inf) & (hi > -np.inf)).all():
                raise ValueError("the header has a minimum that is not below its maximum")
        if self._units is not None and not (self._units.isfinite().all() and self._units[1].all()):
            raise ValueError("the header has a range of 0, or a mean or a range that is not finite")

    def _matrix(self, name: str, rows: int, columns: int) -> np.ndarray:
        found, self._places[name] = [], []
        for _ in range(rows):
            found.append(self._row(f"a row of {name}", columns))
            self._places[name].append(self._place)
        return np.stack(found)
