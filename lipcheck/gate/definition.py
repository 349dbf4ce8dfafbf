"""Whether two runs were about the same constant."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lipcheck.report import strict_json

_DEFINING = (
    "input_range", "around", "within", "any_size", "until", "module", "fix", "minus_identity", "input_scale",
    "output_scale", "weights", "table", "side", "padding", "units",
)  # fmt: skip
"""The options that change the function or the region. The default of each is null or false."""


def differences(
    options: Mapping[str, Any],
    shapes: Sequence[Any] | None,
    present: Mapping[str, Any],
    present_shapes: Sequence[Any],
) -> Iterator[str]:
    """What a run with these options and input shapes did otherwise. A missing key is the default."""
    now = strict_json(present)
    pairs: dict[str, tuple[Any, Any]] = {"norm": (str(options.get("norm", 2)), str(now.get("norm", 2)))}
    if shapes is not None:
        pairs = {"input shape": (shapes, strict_json(present_shapes)), **pairs}
    for name in _DEFINING:
        what = "input range" if name == "input_range" else f"--{name.replace('_', '-')}"
        pairs[what] = (_given(options, name), _given(now, name))
    # Any other `arch` is the model's code, which may change as its weights do.
    if all(str(each.get("arch")).partition(":")[0] == "chain" for each in (options, now)):
        pairs["--arch"] = (options["arch"], now["arch"])
    for what, (before, after) in pairs.items():
        if before != after:
            yield f"another {what} ({_spell(before)}, now {_spell(after)})"


def _given(options: Mapping[str, Any], name: str) -> Any:
    """None for the default, which for an .nnet file is its raw units."""
    value = options.get(name)
    return None if value is False or (name, value) == ("units", "raw") else value


def _spell(value: Any) -> str:
    if isinstance(value, Mapping) and "sha256" in value:
        return f"the array with the digest {value['sha256']!s:.12}"
    return "none" if value is None else f"{value!s:.100}"
