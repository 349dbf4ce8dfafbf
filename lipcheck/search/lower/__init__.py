"""The steepest slope that a search can find, confirmed by a float64 secant."""

from lipcheck.search.lower.steepest import SlopeSearch, steepest_secant

__all__ = ["SlopeSearch", "steepest_secant"]
