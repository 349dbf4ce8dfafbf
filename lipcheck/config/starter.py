"""The text of a first config, with limits a little above a model's present bounds."""

import math
import os
from collections.abc import Mapping
from decimal import ROUND_CEILING, Context
from pathlib import Path
from typing import Any

import yaml

from lipcheck.config.values import names_a_file
from lipcheck.errors import UsageError
from lipcheck.report import Report
from lipcheck.rounding import times

_ARRAYS = ("input_range", "input_scale", "output_scale")
_BASELINE = """
# To limit growth as well, take the # off these lines and run `lipcheck check --update-baseline`.
# baseline: lipcheck-baseline.json
# max_growth: 0.05
"""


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


def starter_text(folder: Path, settings: Mapping[str, Any], limits: Mapping[str, float]) -> str:
    """A config for `folder`. Paths in `settings` are as the command line gave them."""
    described = {name: _as_setting(name, value, folder) for name, value in settings.items()}
    text = "# Settings for lipcheck. Paths are relative to this file, and a flag wins over a line here.\n"
    text += yaml.safe_dump(described, sort_keys=False, allow_unicode=True, width=math.inf)
    text += "\n# `lipcheck check` must prove these, for the network and for each linear layer.\n"
    if "max_bound" not in limits:
        text += "# There is no max_bound, as this model has no usable bound. See `lipcheck estimate`.\n"
    text += "".join(f"{name}: {limit:g}\n" for name, limit in limits.items())
    return text + _BASELINE * ("max_bound" in limits)


def _as_setting(name: str, value: Any, folder: Path) -> Any:
    def relative(path: str | Path) -> str:
        return Path(
            os.path.relpath(Path(path).parent.resolve() / Path(path).name, folder.resolve())
        ).as_posix()

    if name == "fix":
        return {key: relative(held) if names_a_file(held) else held for key, held in value.items()}
    if isinstance(value, Path) or (name in _ARRAYS and names_a_file(value)):
        return relative(value)
    if name == "arch" and (code := value.rpartition(":"))[0].lower().endswith(".py"):
        return f"{relative(code[0])}:{code[2]}"
    return value[0] if name == "input_shape" and len(value) == 1 else value
