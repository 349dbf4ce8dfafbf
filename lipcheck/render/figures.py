"""Numbers as text. Rounding never makes a bound look better than it is."""

from collections.abc import Mapping
from decimal import MAX_EMAX, MIN_EMIN, ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from typing import Any

from lipcheck.report import Network, magnitude

DIGITS = 5


def up(value: float | None, log10: float | None = None, *, digits: int = DIGITS) -> str:
    """An upper bound. One beyond the range of a float is taken from its logarithm."""
    return _spell(magnitude(value, log10), ROUND_CEILING, digits)


def down(value: float | None, *, digits: int = DIGITS) -> str:
    return _spell(magnitude(value), ROUND_FLOOR, digits)


def nearest(value: float | None, log10: float | None = None, *, digits: int = DIGITS) -> str:
    """A figure that is no bound, without trailing zeros."""
    return _spell(magnitude(value, log10), ROUND_HALF_EVEN, digits, trim=True)


def _spell(number: Decimal | None, rounding: str, digits: int, *, trim: bool = False) -> str:
    if number is None:
        return "-"
    if number.is_infinite():
        return "inf" if number > 0 else "-inf"
    number = number or abs(number)  # No -0.
    context = Context(prec=digits, rounding=rounding, Emax=MAX_EMAX, Emin=MIN_EMIN)
    rounded = context.normalize(number) if trim or not number else context.plus(number)
    return f"{rounded:f}" if -4 <= rounded.adjusted() < max(digits, 6) else f"{rounded:e}".replace("+", "")


def growth(factor: float | None) -> str:
    if factor is None:
        return "-"
    return f"{factor - 1:+.2%}" if factor < 10 else f"x{up(factor, digits=3)}"


def network_bound(network: Network) -> str:
    return up(network.upper, network.log10_upper) if network.status == "certified" else network.status


def entry_label(name: str, letter: str) -> str:
    """A bare number would read as a figure."""
    return f"{letter}[{name}]" if name.isdigit() else name


def label_of(options: Mapping[str, Any], side: str, place: int) -> str:
    """Of an entry of the `input` or the `output`, by a report's options."""
    names = options.get(f"{side}_names")
    return entry_label(names[place] if names else str(place), "x" if side == "input" else "y")
