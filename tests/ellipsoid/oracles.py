"""A graph as dense matrices with a free slope for each neuron, and ways to find its worst case."""

from decimal import Decimal

import torch

from lipcheck.ops import Activation
from lipcheck.proof.ellipsoid import bounds
from lipcheck.proof.ellipsoid.sectors import SectorGraph
from tests.norms import searching


def closed_form_bound(layerwise):
    return bounds.ellipsoid_bound(layerwise, searching().choices.at("quick"), Decimal("inf"))


def tuned_bound(layerwise):
    return bounds.ellipsoid_bound(
        layerwise, searching(tight=True).choices.at("tuned"), Decimal("inf"), tuned=True
    )


def direction_bounds(layerwise, directions, *, tune):
    return bounds.direction_bounds(layerwise, directions, searching(tight=tune).choices, tuned=tune)


def sectors_of(layerwise):
    return SectorGraph(layerwise, searching().choices)


class Linearised:
    """Every operator but the activations is replaced by its Jacobian at one point of the input's range."""

    def __init__(self, layerwise, seed=0):
        self.graph, self.random = layerwise.graph, torch.Generator().manual_seed(seed)
        (x,) = self.graph.inputs
        lo, hi = layerwise.boxes[x].lo.clamp(min=-2), layerwise.boxes[x].hi.clamp(max=2)
        values = {x: lo + (hi - lo) * torch.rand(x.shape, generator=self.random, dtype=torch.float64)}
        self.size, self.slopes, self.jacobians = x.size, {}, {}
        for node in self.graph.nodes:
            inputs = tuple(values[value] for value in node.inputs)
            values[node.output] = node.op.run(*inputs).double()
            if isinstance(node.op, Activation):
                box = node.op.slopes(layerwise.site(node))
                self.slopes[node] = [end.expand(node.output.shape).reshape(-1, 1) for end in (box.lo, box.hi)]
            elif inputs:
                blocks = torch.autograd.functional.jacobian(node.op.run, inputs, vectorize=True)
                self.jacobians[node] = [block.reshape(node.output.size, -1) for block in blocks]

    def run(self, columns, activate):
        values = {self.graph.inputs[0]: columns}
        for node in self.graph.nodes:
            inputs = [values[value] for value in node.inputs]
            if node in self.slopes:
                values[node.output] = activate(node, inputs[0])
            else:
                terms = map(torch.matmul, self.jacobians.get(node, ()), inputs)
                values[node.output] = sum(terms, columns.new_zeros(node.output.size, columns.shape[1]))
        return torch.cat([values[value] for value in self.graph.outputs])

    def steepest_pattern(self, direction=None, starts=16, rounds=12):
        """Alternates power steps on the input with moving each slope to its better end."""

        def draw(rows):
            return torch.randn(rows, starts, generator=self.random, dtype=torch.float64)

        x, best = draw(self.size), 0.0
        signs = {node: draw(len(lo)) for node, (lo, _) in self.slopes.items()}
        for _ in range(rounds):
            x = torch.nn.functional.normalize(x, dim=0, eps=1e-300).requires_grad_()
            slopes = {n: hi.where(signs[n] >= 0, lo).requires_grad_() for n, (lo, hi) in self.slopes.items()}
            y = self.run(x, lambda node, z, slopes=slopes: slopes[node] * z)
            lengths = (y if direction is None else direction[None] @ y).norm(dim=0)
            best = max(best, lengths.max().item())
            x, *gradients = torch.autograd.grad(lengths.sum(), [x, *slopes.values()])
            signs = dict(zip(slopes, gradients, strict=True))
        return best

    def lipsdp(self):
        """LipSDP-Neuron (Fazlyab et al., 2019), as one matrix inequality over the input and all neurons."""
        import cvxpy

        sizes = [self.size, *(len(lo) for lo, _ in self.slopes.values())]
        x, *own = torch.eye(sum(sizes), dtype=torch.float64).split(sizes)
        results, terms = dict(zip(self.slopes, own, strict=True)), []

        def activate(node, z):
            (lo, hi), y = self.slopes[node], results[node]
            term = (
                (y - lo * z).numpy().T
                @ cvxpy.diag(cvxpy.Variable(len(y), nonneg=True))
                @ (y - hi * z).numpy()
            )
            terms.append(term + term.T)
            return y

        y, square = self.run(x, activate).numpy(), cvxpy.Variable()
        inequality = square * (x.T @ x).numpy() + sum(terms) - y.T @ y >> 0
        return cvxpy.Problem(cvxpy.Minimize(square), [inequality]).solve(cvxpy.CLARABEL) ** 0.5

    def lipsdp_from_below(self, columns=12, rounds=150):
        """A feasible value of LipSDP's dual: columns that meet each neuron's constraint in their sum."""
        sizes = {None: self.size, **{node: len(lo) for node, (lo, _) in self.slopes.items()}}
        free = {
            k: torch.randn(n, columns, generator=self.random, dtype=torch.float64) for k, n in sizes.items()
        }

        def unit(key, rows):
            return rows / rows.norm(dim=1 if key else None, keepdim=True).clamp(min=1e-300)

        def activate(node, z):
            lo, hi = self.slopes[node]
            return (lo + hi) / 2 * z + (hi - lo) / 2 * z.norm(dim=1, keepdim=True) * free[node]

        for _ in range(rounds):
            free = {key: unit(key, rows.detach()).requires_grad_() for key, rows in free.items()}
            length = self.run(free[None], activate).norm()
            gradients = torch.autograd.grad(length, list(free.values()))
            free = {key: unit(key, g) + 0.3 * free[key] for key, g in zip(free, gradients, strict=True)}
        return length.item()
