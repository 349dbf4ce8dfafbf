"""The text of a first config, with limits a little above a model's present bounds."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from decimal import ROUND_CEILING, Context, Decimal
from pathlib import Path
from typing import Any

import yaml

from lipcheck.config.document import MAX_BYTES
from lipcheck.config.values import names_a_file
from lipcheck.errors import UsageError
from lipcheck.report import Report
from lipcheck.rounding import times

_ARRAYS = ("input_range", "input_scale", "output_scale")
_LEAST_WIDTH = 1e-6
"""Of an output's range, as a share of its size."""
_BASELINE = """
# To limit growth as well, take the # off these lines and run `lipcheck check --update-baseline`.
# baseline: lipcheck-baseline.json
# max_growth: 0.05
"""


Ranges = dict[str, tuple[float, float]]


def starting_ranges(report: Report, headroom: float, held: Collection[int]) -> dict[str, Ranges]:
    """Limits around the proved slopes and outputs of `--gains`. An input that is `held` has no slope."""

    def name(side: str, place: int) -> str:
        names = report.options.get(f"{side}_names")
        return names[place] if names else str(place)

    slopes, outputs = {}, {}
    for i, row in enumerate(zip(report.gains.min, report.gains.max, strict=True) if report.gains else ()):
        for j, (lo, hi) in enumerate(zip(*row, strict=True)):
            if j not in held:
                slopes[f"{name('output', i)}/{name('input', j)}"] = _around(lo, hi, (lo, hi), headroom)
    for i, (lo, hi) in enumerate(
        zip(report.outputs.min, report.outputs.max, strict=True) if report.outputs else ()
    ):
        # An output may lie far from 0, so its room goes by its width.
        sizes = (hi - lo, _LEAST_WIDTH * lo, _LEAST_WIDTH * hi) if hi - lo < math.inf else (lo, hi)
        outputs[name("output", i)] = _around(lo, hi, sizes, headroom)
    limiting = {
        option: {key: ends for key, ends in ranges.items() if any(map(math.isfinite, ends))}
        for option, ranges in (("slope_range", slopes), ("output_range", outputs))
    }
    return {option: ranges for option, ranges in limiting.items() if ranges}


def _around(lo: float, hi: float, sizes: Sequence[float], headroom: float) -> tuple[float, float]:
    """Wider by a share of the largest finite size, to three digits of that. A proved sign stays."""
    size = max((abs(each) for each in sizes if math.isfinite(each)), default=0.0)
    step = Decimal(10) ** (Decimal(size).adjusted() - 2)

    def above(end: float) -> float:
        if not abs(wider := end + headroom * size) < math.inf:
            return math.inf
        rounded = max(end, float((Decimal(wider) / step).to_integral_value(ROUND_CEILING) * step))
        return min(rounded, 0.0) if end <= 0 else rounded

    return 0.0 - above(-lo), 0.0 + above(hi)


def starting_limits(report: Report, headroom: float) -> dict[str, float]:
    """The limits that the model can be proved to meet, each rounded up to three digits."""
    layers = [
        math.inf if each.worst_upper is None else each.worst_upper
        for each in report.layers
        if each.kind == "linear"
    ]
    bounds = {
        "max_bound": report.network.upper if report.network.status == "certified" else None,
        "max_layer": max(layers, default=None),
    }
    rounded = Context(prec=3, rounding=ROUND_CEILING).plus
    limits = {
        name: float(rounded(times(bound, 1 + headroom)))
        for name, bound in bounds.items()
        if bound is not None and bound * (1 + headroom) < 1e308
    }
    if not limits:
        raise UsageError(
            f"There is no bound to set a limit on: the model is {report.network.status}, and has no dense or "
            "convolution layer. `lipcheck estimate` says what is in the way."
        )
    return limits


def starter_text(
    folder: Path, settings: Mapping[str, Any], limits: Mapping[str, float], ranges: Mapping[str, Ranges]
) -> str:
    """A config for `folder`. Paths in `settings` are as the command line gave them."""
    described = {name: _as_setting(name, value, folder) for name, value in settings.items()}
    text = "# Settings for lipcheck. Paths are relative to this file, and a flag wins over a line here.\n"
    text += yaml.safe_dump(described, sort_keys=False, allow_unicode=True, width=math.inf)
    text += "\n# `lipcheck check` must prove these, for the network and for each linear layer.\n"
    if "max_bound" not in limits:
        text += "# There is no max_bound, as this model has no usable bound. See `lipcheck estimate`.\n"
    text += "".join(f"{name}: {limit:g}\n" for name, limit in limits.items())
    if ranges:
        text += "\n# And these, for each slope and output. An end of 0 keeps a sign that is proved.\n"
        pairs = {name: {key: list(ends) for key, ends in each.items()} for name, each in ranges.items()}
        text += yaml.safe_dump(pairs, sort_keys=False, allow_unicode=True, default_flow_style=None)
    text += _BASELINE * ("max_bound" in limits)
    if len(text.encode()) > MAX_BYTES:
        raise UsageError(
            f"With a limit on each slope, the config would be larger than {MAX_BYTES // 1024} KiB. "
            "Leave out --gains, and limit the slopes by globs, as in --slope-range '*/*=-5,5'."
        )
    return text


def _as_setting(name: str, value: Any, folder: Path) -> Any:
    def relative(path: str | Path) -> str:
        return Path(
            os.path.relpath(Path(path).parent.resolve() / Path(path).name, folder.resolve())
        ).as_posix()

    if name == "fix":
        return {key: relative(held) if names_a_file(held) else held for key, held in value.items()}
    if isinstance(value, Path) or (name in _ARRAYS and isinstance(value, str) and names_a_file(value)):
        return relative(value)
    if name == "arch" and (code := value.rpartition(":"))[0].lower().endswith(".py"):
        return f"{relative(code[0])}:{code[2]}"
    return value[0] if name == "input_shape" and len(value) == 1 else value
