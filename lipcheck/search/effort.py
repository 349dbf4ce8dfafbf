"""How hard to search."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Effort:
    """It changes the cost and the tightness of a bound, never its validity."""

    device: str = "cpu"
    seed: int = 0
    observe: bool = True
    """Whether to look for lower bounds."""
    refine: bool = False
    """Whether to spend more on the norm of each layer."""
    tight: bool = False
    gap: float | None = None
    """Branch until upper <= (1 + gap) * lower."""
    limit: float | None = None
    """A gate's limit: nothing more is needed once it is proved to hold, or seen to be broken."""
    claim: float | None = None
    """That of an older certificate, whose missing numbers are searched for until it is proved."""
    gains: bool = False
    """Whether to bound each output's slope in each input too."""
