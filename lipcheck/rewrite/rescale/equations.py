"""Homogeneous linear equations between the logarithms of factors, solved as they arrive."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

LinearForm = Mapping[Hashable, float]
"""A sum of unknowns, each with its coefficient. The empty sum is the logarithm of 1."""

_NEGLIGIBLE = 1e-9


def combine(*terms: tuple[float, LinearForm]) -> LinearForm:
    total: dict[Hashable, float] = defaultdict(float)
    for weight, form in terms:
        for unknown, coefficient in form.items():
            total[unknown] += weight * coefficient
    return {unknown: value for unknown, value in total.items() if abs(value) > _NEGLIGIBLE}


class Equations:
    """Each equation is solved for its newest unknown, so a bias follows the weights before it."""

    def __init__(self) -> None:
        self.ages: dict[Hashable, int] = {}
        self.solved: dict[Hashable, LinearForm] = {}
        self._users: dict[Hashable, set[Hashable]] = defaultdict(set)

    def unknown(self, name: Hashable) -> LinearForm:
        self.ages.setdefault(name, len(self.ages))
        return {name: 1.0}

    @property
    def free(self) -> list[Hashable]:
        return [name for name in self.ages if name not in self.solved]

    def reduced(self, form: LinearForm) -> LinearForm:
        """The same sum in free unknowns only."""
        return combine(*((weight, self.solved.get(name, {name: 1.0})) for name, weight in form.items()))

    def equate(self, left: LinearForm, right: LinearForm) -> None:
        if left is right or not (difference := self.reduced(combine((1, left), (-1, right)))):
            return
        pivot = max(difference, key=self.ages.__getitem__)
        self.solved[pivot] = combine((1, {pivot: 1.0}), (-1 / difference[pivot], difference))
        for user in {pivot, *self._users.pop(pivot, ())}:
            self.solved[user] = self.reduced(self.solved[user])
            for name in self.solved[user]:
                self._users[name].add(user)
