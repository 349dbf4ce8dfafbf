"""The checks that `torch.distributions` makes of its arguments, which decide only whether it raises."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from itertools import dropwhile
from traceback import walk_stack

from torch import distributions

CAUGHT = "the model catches the error of a check of arguments, which is a branch on its input"

_CHECKING = {
    method.__code__
    for method in (
        distributions.Distribution.__init__,
        distributions.Distribution._validate_sample,
        distributions.ContinuousBernoulli.__init__,
        distributions.Geometric.__init__,
    )
}
"""Each raises a ValueError unless a tensor is true, and reads no other value."""
_ON_THE_WAY = {"is_asking", "__torch_function__", "check"}


class Validation:
    """Answers those checks in one pass, so that no setting has to change. Only number `failing` fails."""

    def __init__(self, failing: int | None = None) -> None:
        self.failing, self.count = failing, 0
        self.firsts: dict[Hashable, int] = {}
        """The number of the first check under each call stack. Later ones meet the same handlers."""

    @staticmethod
    def is_asking() -> bool:
        """Whether such a check wants the truth value at hand."""
        codes = (frame.f_code for frame, _ in walk_stack(inspect.currentframe()))
        return next(dropwhile(lambda code: code.co_name in _ON_THE_WAY, codes), None) in _CHECKING

    def passes(self, error: type[Exception] = ValueError) -> bool:
        stack = tuple((frame.f_code, frame.f_lasti) for frame, _ in walk_stack(inspect.currentframe()))
        self.firsts.setdefault(stack, self.count)
        self.count += 1
        if self.count - 1 == self.failing:
            raise error("An argument is invalid.")
        return True
