"""The checks on slopes, outputs and properties, and the inputs that break a limit."""

import struct
from collections.abc import Mapping, Sequence

from lipcheck.render.figures import DIGITS, down, entry_label, nearest, up
from lipcheck.report import Counterexample, RequirementCheck

_INPUTS_SHOWN, _OUTPUTS_SHOWN = 24, 10


def range_figures(check: RequirementCheck) -> tuple[str, str]:
    """The limit and the proved ends, with enough digits to show on which side of the limit each lies."""
    if check.limit is None:
        return "-", "-"
    digits = _digits_apart([check.min, check.max], check.limit)
    limit = " to ".join(nearest(end, digits=12) for end in check.limit)
    return limit, f"{down(check.min, digits=digits)} to {up(check.max, digits=digits)}"


def _digits_apart(figures: Sequence[float | None], ends: Sequence[float]) -> int:
    pairs = [(figure, end) for figure in figures for end in ends if figure and figure != end]
    return next(
        (
            digits
            for digits in range(DIGITS, 12)
            if not any(abs(figure - end) < abs(figure) * 10.0 ** (1 - digits) for figure, end in pairs)
        ),
        12,
    )


def counterexample_text(found: Counterexample, limit: Sequence[float]) -> str:
    value = nearest(found.value, digits=_digits_apart([found.value], limit))
    if found.is_private:
        return f"The model reaches {value} at an input that may give your sample away. --witness saves it."
    inputs = _entries(found.inputs, "x", _INPUTS_SHOWN, found.inputs_left_out)
    sentence = f"With {inputs}, the model gives {_entries(found.outputs, 'y', _OUTPUTS_SHOWN, 0)}."
    if any(len(values) > 1 for values in found.inputs.values()):
        sentence += f" That is a slope of {value}."
    return sentence + " --witness saves the whole input." * (len(found.inputs) > _INPUTS_SHOWN)


def _entries(values: Mapping[str, Sequence[float]], letter: str, most: int, left_out: int) -> str:
    """Of too many, those that move most."""
    kept = set(sorted(values, key=lambda name: -abs(values[name][0] - values[name][-1]))[:most])
    parts = []
    for name in filter(kept.__contains__, values):
        first, last = _exactly(values[name][0]), _exactly(values[name][-1])
        change = f"= {first}" if first == last else f"from {first} to {last}"
        parts.append(f"{entry_label(name, letter)} {change}")
    rest = len(values) - len(kept) + left_out
    return ", ".join(parts) + f" and {rest:,} more" * bool(rest)


def _exactly(value: float) -> str:
    """The fewest digits from which float32 gets the same number back, or float64 if it takes that."""

    def single(number: float) -> float:
        return struct.unpack("f", struct.pack("f", number))[0]

    if abs(value) < 1e38 and single(value) == value:
        value = next(short for n in range(1, 10) if single(short := float(f"{value:.{n}g}")) == value)
    return repr(value).removesuffix(".0")
