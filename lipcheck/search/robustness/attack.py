"""Looks for the nearest input of another class, by Frank-Wolfe steps on each rival's lead.

A step moves towards the point of the region where the linearised lead is largest, so one method serves
every norm, and never leaves the input range.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from operator import attrgetter

import torch
from torch import Tensor
from torch.linalg import vector_norm

from lipcheck import budget, deadline
from lipcheck.graph import Box, run_flat
from lipcheck.proof.classifier import as_classes
from lipcheck.proof.cost import multiplications
from lipcheck.proof.radii import Radii
from lipcheck.rounding import error_of
from lipcheck.search.engine.maximise import Trials, maximise

_CLEAR_LEAD = 2e-5
"""Relative to the scores, so that a flip survives another order of summing."""
_INSIDE = 1 - 1e-9

Advance = Callable[[Tensor, int, Tensor, Tensor, Tensor], Tensor]
"""The next step, from the last, their count, the rivals' leads and gradients, and the nearest flips."""


class Attack:
    """Its points are such as the input's dtype, `held_in`, can hold, once they are multiplied by `units`.

    `exact_radii` leave roundoff out, and so tell the rivals apart where it hides their distances. The
    searches yield after each batch.
    """

    def __init__(
        self, radii: Radii, exact_radii: Tensor, held_in: torch.dtype, units: Tensor, seed: int
    ) -> None:
        classifier, self.exact_radii, self.held_in, self.units = radii.classifier, exact_radii, held_in, units
        self.classifier, self.radii, self.random = classifier, radii, torch.Generator().manual_seed(seed)
        self.nearest = self._confirmed = Trials(torch.full_like(radii.x[:, :1], -math.inf), radii.x)
        """Each sample's nearest flip so far, which scores minus its distance."""
        self.closest = radii.scores.margins(radii.y)
        """(samples, classes): the least margins that `press` has seen."""
        nodes, coarsest = classifier.graph.nodes, classifier.ties.arithmetic.default[0]
        is_wide = coarsest == torch.float64 or any(node.op.kind == "implicit" for node in nodes)
        self.dtype = torch.float64 if is_wide else torch.float32
        self.clear_lead = max(_CLEAR_LEAD, torch.finfo(coarsest).eps)
        affordable = budget.ATTACK_STEP_WORK // max(1, sum(map(multiplications, nodes)))
        self.batch = classifier.batch
        self.rivals = int(max(1, min(affordable, budget.MOST_ATTACKED_RIVALS, radii.by_rival.shape[1] - 1)))

    @property
    def distance(self) -> Tensor:
        """To each sample's nearest flip so far."""
        return -self.nearest.scores[:, 0]

    def seek(self, samples: Tensor) -> Iterator[None]:
        """At any distance: each step is scaled to just cross the linearised boundary."""
        for part, rivals in self._batches(*self._pairs(samples, min(2, self.rivals))):
            self._seek(part, rivals)
            yield

    def _seek(self, samples: Tensor, rivals: Tensor) -> None:
        radius = self._beyond[samples, rivals].clamp(1e-6, 1e6)

        def advanced(step: Tensor, count: int, lead: Tensor, gradient: Tensor, found: Tensor) -> Tensor:
            nonlocal radius
            # Boundaries curve away, so the aim goes further past until a flip is found, and then closer.
            overshoot = torch.where(found.isinf(), 0.02 * 1.6**count, 0.04 * 0.7**count)
            needed = ((gradient * step).sum(1) - lead) * (1 + overshoot)
            step = step.lerp(self._steepest(samples, gradient, radius), 0.6 if count else 1.0)
            scale = (needed / (gradient * step).sum(1)).nan_to_num(1.0).clamp(0.5, 2 if count else 1e12)
            radius = (self._length(step) * scale).clamp(min=1e-12)
            return self._inside(samples, step * scale[:, None])

        self._descend(
            samples, rivals, torch.zeros_like(self.radii.x[samples]), advanced, budget.SEEK_STEPS, 0.0
        )

    def press(self, samples: Tensor, radius: float, *, at_random: bool) -> Iterator[None]:
        """Within the radius, from the sample itself or from a random point."""
        rows, rivals = self._pairs(samples[self.distance[samples] > radius], self.rivals)
        unproved = self.radii.by_rival[rows, rivals] < radius
        for part, own in self._batches(rows[unproved], rivals[unproved]):
            self._press(part, own, radius, at_random)
            yield

    def _press(self, rows: Tensor, rivals: Tensor, radius: float, at_random: bool) -> None:
        x = self.radii.x[rows]
        step, limit = torch.zeros_like(x), (radius * _INSIDE - self._length(self._held(x, x) - x)).relu()
        if at_random:
            step = self._steepest(
                rows, torch.randn(step.shape, dtype=step.dtype, generator=self.random), limit
            )

        def advanced(step: Tensor, count: int, lead: Tensor, gradient: Tensor, found: Tensor) -> Tensor:
            self.closest[rows, rivals] = self.closest[rows, rivals].fmin(-lead.detach())
            return step.lerp(self._steepest(rows, gradient, limit), 3 / (count + 3 + at_random))

        self._descend(rows, rivals, step, advanced, budget.PRESS_STEPS, radius)

    def _batches(self, samples: Tensor, rivals: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for first in range(0, len(samples), self.batch):
            if not deadline.has_passed():
                yield samples[first : first + self.batch], rivals[first : first + self.batch]

    def _descend(
        self, samples: Tensor, rivals: Tensor, step: Tensor, advanced: Advance, steps: int, enough: float
    ) -> None:
        counts = itertools.count()

        def nearest(best: Trials) -> Tensor:
            return self.distance.scatter_reduce(0, samples, -best.scores[:, 0], "amin")[samples]

        def tried(best: Trials, done: float) -> Trials | None:
            nonlocal step
            if deadline.has_passed() or (nearest(best) <= enough).all():
                return None
            flips, lead, gradient = self._observe(samples, rivals, step)
            step = advanced(step, next(counts), lead, gradient, nearest(best).minimum(nearest(flips)))
            return flips

        best = maximise(tried, Trials(torch.full_like(step[:, :1], -math.inf), step), steps + 1)
        is_nearest = (
            (-best.scores[:, 0] == nearest(best)) & (nearest(best) < self.distance[samples])
        ).nonzero()[:, 0]
        chosen = dict(zip(samples[is_nearest].tolist(), is_nearest.tolist(), strict=True))
        places, rows = (torch.tensor(list(each), dtype=torch.int64) for each in (chosen, chosen.values()))
        pairs = zip(vars(self.nearest).values(), vars(best).values(), strict=True)
        self.nearest = Trials(*(old.index_copy(0, places, new[rows]) for old, new in pairs))

    @property
    def _beyond(self) -> Tensor:
        return self.radii.by_rival.maximum(self.exact_radii)

    def _pairs(self, samples: Tensor, rivals: int) -> tuple[Tensor, Tensor]:
        nearest = self._beyond[samples].topk(rivals, largest=False).indices
        return samples.repeat_interleave(rivals), nearest.flatten()

    def _length(self, steps: Tensor) -> Tensor:
        return vector_norm(steps, self.radii.problem.norm.order, 1)

    def _inside(self, samples: Tensor, step: Tensor) -> Tensor:
        x, box = self.radii.x[samples], self.radii.problem.box
        return (x + step).clamp(box.lo, box.hi) - x

    def _held(self, points: Tensor, x: Tensor) -> Tensor:
        """Rounded towards x, which keeps them in a ball around it, and then into the input range."""
        box, units = self.radii.problem.box, self.units
        if not units.dim():
            return self._rounded(points, x, box)
        # The problem's box was rounded outward.
        inner = Box(box.lo * units, box.hi * units).widened(-error_of(8))
        return self._rounded(points * units, x * units, inner) / units

    def _rounded(self, points: Tensor, x: Tensor, box: Box) -> Tensor:
        if not self.held_in.is_floating_point:
            whole = (x.round() + (points - x).trunc()).clamp(box.lo.ceil(), box.hi.floor())
            limits = (
                (0, 1) if self.held_in == torch.bool else attrgetter("min", "max")(torch.iinfo(self.held_in))
            )
            return whole.clamp(*map(float, limits))
        held = points.to(self.held_in)
        held = held.where((held - x).abs() <= (points - x).abs(), held.nextafter(x.to(held)))
        held = held.where(held >= box.lo, held.nextafter(torch.full_like(held, math.inf)))
        return held.where(held <= box.hi, held.nextafter(torch.full_like(held, -math.inf))).double()

    def _steepest(self, samples: Tensor, gradient: Tensor, radius: Tensor) -> Tensor:
        return self.radii.regions(samples, radius, "cpu").steepest(gradient[:, None])[:, 0]

    def _observe(self, samples: Tensor, rivals: Tensor, step: Tensor) -> tuple[Trials, Tensor, Tensor]:
        """The points, which score minus their distance if they flip, and the rivals' leads and gradients."""
        box, y, device = self.radii.problem.box, self.radii.y[samples, None], self.classifier.device
        x = self.radii.x[samples]
        points = self._held((x + step).clamp(box.lo, box.hi), x)
        with torch.enable_grad():
            moved = points.to(device, self.dtype, copy=True).requires_grad_()
            scores = as_classes(run_flat(self.classifier.graph, moved)).cpu()
            lead = (scores.gather(1, rivals[:, None]) - scores.gather(1, y))[:, 0]
            (gradient,) = (
                torch.autograd.grad(lead.sum(), moved, materialize_grads=True)
                if lead.requires_grad
                else (0 * moved,)
            )
        best, own = scores.amax(1), scores.gather(1, y)[:, 0]
        flipped = best - own > self.clear_lead * scores.abs().median(1).values.maximum(best.abs() + own.abs())
        flipped &= ((points >= box.lo) & (points <= box.hi) & points.isfinite()).all(1)
        flipped &= self.radii.problem.admits(points)
        flips = Trials(-self._length(points - x).where(flipped, math.inf)[:, None], points)
        return flips, lead.double(), gradient.cpu().double().nan_to_num(0.0, 0.0, 0.0)

    def confirm(self, classes: Callable[[Tensor], Tensor]) -> None:
        """Forgets the new flips that the model does not make. `classes` gives its own, or -1 for none."""
        scores = self.nearest.scores.clone()
        if len(found := (scores > self._confirmed.scores).nonzero()[:, 0]):
            given = classes(self.nearest.points[found])
            scores[found[(given < 0) | (given == self.radii.y[found])]] = -math.inf
        self.nearest = self._confirmed = self._confirmed.or_better(Trials(scores, self.nearest.points))
