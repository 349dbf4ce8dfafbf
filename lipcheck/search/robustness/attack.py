"""Looks for the nearest input of another class, by Frank-Wolfe steps on each rival's lead.

A step moves towards the point of the region where the linearised lead is largest, so one method serves
every norm, and never leaves the input range.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from operator import attrgetter

import torch
from torch import Tensor
from torch.linalg import vector_norm

from lipcheck import budget, deadline
from lipcheck.graph import run_flat
from lipcheck.proof.classifier import as_classes
from lipcheck.proof.cost import multiplications
from lipcheck.proof.radii import Radii
from lipcheck.search.engine.maximise import Trials, maximise

_CLEAR_LEAD = 2e-5
"""Relative to the scores, so that a flip survives another order of summing."""
_INSIDE = 1 - 1e-9

Advance = Callable[[Tensor, int, Tensor, Tensor], Tensor]
"""The next step, from the last one, their count so far, and the rivals' leads and gradients there."""


class Attack:
    """Its points are such as the input's dtype, `held_in`, can hold.

    `exact_radii` leave roundoff out, and so tell the rivals apart where it hides their distances.
    """

    def __init__(self, radii: Radii, exact_radii: Tensor, held_in: torch.dtype, seed: int) -> None:
        classifier, self.exact_radii, self.held_in = radii.classifier, exact_radii, held_in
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
        self.rivals = int(max(1, min(affordable, budget.MOST_ATTACKED_RIVALS, radii.by_rival.shape[1] - 1)))

    @property
    def distance(self) -> Tensor:
        """To each sample's nearest flip so far."""
        return -self.nearest.scores[:, 0]

    def seek(self, samples: Tensor) -> None:
        """At any distance: each step is scaled to just cross the linearised boundary."""
        samples, rivals = self._pairs(samples, min(2, self.rivals))
        radius = self._beyond[samples, rivals].clamp(1e-6, 1e6)

        def advanced(step: Tensor, count: int, lead: Tensor, gradient: Tensor) -> Tensor:
            nonlocal radius
            # Boundaries curve away, so the aim goes further past until a flip is found, and then closer.
            overshoot = torch.where(self.distance[samples].isinf(), 0.02 * 1.6**count, 0.04 * 0.7**count)
            needed = ((gradient * step).sum(1) - lead) * (1 + overshoot)
            step = step.lerp(self._steepest(samples, gradient, radius), 0.6 if count else 1.0)
            scale = (needed / (gradient * step).sum(1)).nan_to_num(1.0).clamp(0.5, 2 if count else 1e12)
            radius = (self._length(step) * scale).clamp(min=1e-12)
            return self._inside(samples, step * scale[:, None])

        self._descend(
            samples, rivals, torch.zeros_like(self.radii.x[samples]), advanced, budget.SEEK_STEPS, 0.0
        )

    def press(self, samples: Tensor, radius: float, *, at_random: bool) -> None:
        """Within the radius, from the sample itself or from a random point."""
        rows, rivals = self._pairs(samples[self.distance[samples] > radius], self.rivals)
        unproved = self.radii.by_rival[rows, rivals] < radius
        rows, rivals = rows[unproved], rivals[unproved]
        if not len(rows):
            return
        x = self.radii.x[rows]
        step, limit = torch.zeros_like(x), (radius * _INSIDE - self._length(self._held(x, x) - x)).relu()
        if at_random:
            step = self._steepest(
                rows, torch.randn(step.shape, dtype=step.dtype, generator=self.random), limit
            )

        def advanced(step: Tensor, count: int, lead: Tensor, gradient: Tensor) -> Tensor:
            self.closest[rows, rivals] = self.closest[rows, rivals].fmin(-lead.detach())
            return step.lerp(self._steepest(rows, gradient, limit), 3 / (count + 3 + at_random))

        self._descend(rows, rivals, step, advanced, budget.PRESS_STEPS, radius)

    def _descend(
        self, samples: Tensor, rivals: Tensor, step: Tensor, advanced: Advance, steps: int, enough: float
    ) -> None:
        counts = itertools.count()

        def tried(best: Trials, done: float) -> Trials | None:
            nonlocal step
            if deadline.has_passed() or (best.scores[samples] >= -enough).all():
                return None
            flips, lead, gradient = self._observe(samples, rivals, step)
            self.nearest = best.or_better(flips)
            step = advanced(step, next(counts), lead, gradient)
            return flips

        self.nearest = maximise(tried, self.nearest, steps + 1)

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
        box = self.radii.problem.box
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
        """The points that flip, and the rivals' leads and their gradients."""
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
        flips = self._nearest_of(samples[flipped], points[flipped])
        return flips, lead.double(), gradient.cpu().double().nan_to_num(0.0, 0.0, 0.0)

    def _nearest_of(self, samples: Tensor, points: Tensor) -> Trials:
        """A row for every sample."""
        distances = self._length(points - self.radii.x[samples])
        least = torch.full_like(self.distance, math.inf).scatter_reduce(0, samples, distances, "amin")
        is_nearest = (distances == least[samples]).nonzero()[:, 0]
        chosen = dict(zip(samples[is_nearest].tolist(), is_nearest.tolist(), strict=True))
        nearest = self.radii.x.clone()
        nearest[list(chosen)] = points[list(chosen.values())]
        return Trials(-least[:, None], nearest)

    def confirm(self, classes: Callable[[Tensor], Tensor]) -> None:
        """Forgets the new flips that the model does not make. `classes` gives its own, or -1 for none."""
        scores = self.nearest.scores.clone()
        if len(found := (scores > self._confirmed.scores).nonzero()[:, 0]):
            given = classes(self.nearest.points[found])
            scores[found[(given < 0) | (given == self.radii.y[found])]] = -math.inf
        self.nearest = self._confirmed = self._confirmed.or_better(Trials(scores, self.nearest.points))
