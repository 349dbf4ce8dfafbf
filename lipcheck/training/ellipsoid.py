"""The l2 bound of `lipcheck.proof.ellipsoid`, along the same plan, with gradients for the weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal

import torch
from torch import Tensor, nn

from lipcheck import budget
from lipcheck.graph import Graph, Node, Value
from lipcheck.graph.constants import Constants, op_with
from lipcheck.ops import Diagonal, Weighted
from lipcheck.proof.ellipsoid.interpreter import Block, Blocks, Grow, Matrix, Policy, interpret
from lipcheck.proof.ellipsoid.pullback import Link
from lipcheck.proof.ellipsoid.spaces import Space, Torus
from lipcheck.proof.ellipsoid.steps import Combine, Enclose, Map, Plan, PlanStep, Pool, Rescale, Share
from lipcheck.training.enclosure import TrainedMultiplier, soft_max
from lipcheck.training.frequencies import Sampler

_TINY = 1e-30


def fibre_counts(plan: Plan) -> dict[Torus, tuple[int, float]]:
    """For each torus with spatial axes, how many fibres a pass can afford, and the work of one."""
    work: Counter[Torus] = Counter()
    for space, amount in plan.work.items():
        if space.torus and space.rank:
            work[space.torus] += amount  # type: ignore[assignment]
    fewest, most = budget.ELLIPSOID_FEWEST_FIBRES, budget.ELLIPSOID_MOST_FIBRES
    return {
        torus: (max(fewest, min(most, int(budget.ELLIPSOID_TORUS_WORK / each))), each)
        for torus, each in work.items()
    }


def pass_work(plan: Plan) -> float:
    flat = sum(amount for space, amount in plan.work.items() if not space.rank)
    tori = fibre_counts(plan).items()
    return flat + sum(min(count, torus.fibre_count) * each for torus, (count, each) in tori)


class _RunningNorm(nn.Module):
    """A layer's norm, for a layer that the plan leaves to its scalar rule."""

    vector: Tensor

    def __init__(self, node: Node, random: torch.Generator) -> None:
        super().__init__()
        self.register_buffer("vector", torch.randn(node.inputs[0].shape, generator=random))
        self.steps = budget.ELLIPSOID_FIRST_POWER_STEPS

    def forward(self, op: Weighted) -> Tensor:
        weight = op.weight.tensor.to(self.vector)
        unit = weight.detach() / (weight.detach().abs().max() + _TINY)
        for _ in range(self.steps):
            image, transposed = torch.func.vjp(lambda x: op.apply(x, unit), self.vector)  # type: ignore[misc]
            (turned,) = transposed(image)
            self.vector = turned / turned.norm() if turned.any() else self.vector
        self.steps = budget.ELLIPSOID_POWER_STEPS
        return op.apply(self.vector, weight).norm()


class EllipsoidBound(nn.Module):
    """Its parameters are the plan's free numbers, each under the place of its step."""

    like: Tensor

    def __init__(self, graph: Graph, plan: Plan, *, any_size: bool, seed: int) -> None:
        super().__init__()
        self.graph, self.plan = graph, plan
        self.random = torch.Generator().manual_seed(seed)
        self.register_buffer("like", torch.zeros(()), persistent=False)
        steps = {str(place): step for place, step in enumerate(plan.steps)}
        self.keys = {step: key for key, step in steps.items()}
        self.enclosures = nn.ModuleDict(
            {k: TrainedMultiplier(s) for k, s in steps.items() if isinstance(s, Enclose)}
        )
        self.splits = nn.ParameterDict({k: torch.zeros(()) for k, s in steps.items() if isinstance(s, Share)})
        scalar = {k: graph.producers.get(s.into) for k, s in steps.items() if isinstance(s, Combine)}
        layers = {k: node for k, node in scalar.items() if node and isinstance(node.op, Weighted)}
        self.norms = nn.ModuleDict({k: _RunningNorm(node, self.random) for k, node in layers.items()})
        pooled = {step.space.torus for step in plan.steps if isinstance(step, Pool)}
        self.samplers: dict[Torus | None, Sampler] = {
            torus: Sampler(torus, count, any_size=any_size, pooled=torus in pooled)
            for torus, (count, _) in fibre_counts(plan).items()
        }

    @property
    def is_sampled(self) -> bool:
        return not all(each.takes_all for each in self.samplers.values())

    def forward(self, constants: Constants) -> Tensor:
        """The logarithm of the bound. Raises Unproved if a weight is not finite."""
        steps = tuple(new for step in self.plan.steps for new in self._now(step, constants))
        return interpret(replace(self.plan, steps=steps), _Training(self)).mean_log.to(self.like) / 2

    def _now(self, step: PlanStep, constants: Constants) -> Iterator[PlanStep]:
        """The step at the present weights."""
        node = self.graph.producers.get(step.into) if isinstance(step, Rescale | Combine) else None
        op = node and op_with(node.op, constants)
        if isinstance(step, Map):
            step = replace(step, links=tuple(_link_with(link, constants) for link in step.links))
        elif isinstance(step, Rescale) and isinstance(op, Diagonal):
            step = replace(step, factors=op.slope.abs() + _TINY)
        elif isinstance(step, Combine) and isinstance(op, Weighted | Diagonal):
            scaled = replace(step.balls[0])
            gain = op.slope.abs().max() if isinstance(op, Diagonal) else self.norms[self.keys[step]](op)
            yield Rescale(step.balls[0], gain + _TINY, scaled)
            step = replace(step, balls=(scaled,), gains=(Decimal(1),))
        yield step


def _link_with(link: Link, constants: Constants) -> Link:
    op, stencil = op_with(link.node.op, constants), link.stencil
    if stencil and isinstance(op, Weighted):
        stencil = replace(stencil, weight=op.weight.tensor.reshape(stencil.weight.shape))
    elif op is link.node.op:
        return link
    return Link(replace(link.node, op=op), stencil, link.spacing)


class _Training(Policy):
    """One pass, at some of the frequencies."""

    def __init__(self, bound: EllipsoidBound) -> None:
        super().__init__(bound.like, outward=False)
        self.bound = bound
        self.fibres = {torus: each.draw(bound.random) for torus, each in bound.samplers.items()}

    def matrix(self, step: Map) -> Matrix:
        fibres = self.fibres[step.space.torus] if step.space.rank else step.space.fibres()
        matrices = step.matrices(fibres, self.like)
        peaks = {key: _peak(matrix) for key, matrix in matrices.items()}
        return Matrix(peaks, lambda _: {key: matrix / peaks[key] for key, matrix in matrices.items()})

    def ratio(self, step: Share) -> Tensor:
        return self.bound.splits[self.bound.keys[step]].exp()

    def multiplier(self, step: Enclose, joint: Block) -> tuple[Tensor, Grow]:
        note = self.bound.samplers[step.space.torus].note if step.space.rank else lambda tops: None
        return self.bound.enclosures[self.bound.keys[step]](joint.tensor, note)

    def take(self, blocks: Blocks, key: Value | None) -> Block:
        """The plan of last resort gives each reader the whole of a ball."""
        return blocks[key]

    def largest(self, entries: Tensor) -> Tensor:
        return soft_max(entries) if entries.numel() > 1 else entries.reshape(())

    def everywhere(self, space: Space, joint: Tensor) -> Tensor:
        return self.bound.samplers[space.torus].spread(joint)


def _peak(tensor: Tensor) -> float:
    tensor = tensor.detach().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).abs().max().item() + _TINY
