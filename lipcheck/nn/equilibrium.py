"""A dense implicit layer that has exactly one solution, whatever its parameters."""

import copy
import math

import torch
from torch import Tensor, nn

from lipcheck.errors import UsageError
from lipcheck.nn.implicit import SolvedLayer, require_width, working_dtype
from lipcheck.nn.solvers import Reflection

# The bound on |C|. It is also the rate at which the solve is sure to converge, and it allows |W| up to 18.
CONTRACTION = 0.9

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
    "hardtanh": nn.Hardtanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "identity": nn.Identity,
}


def has_unit_slopes(activation: nn.Module) -> bool:
    """Whether this is one of the activations above, set so that all its slopes lie in [0, 1]."""
    left_slope = getattr(activation, "negative_slope", getattr(activation, "alpha", 0))
    smooth = getattr(activation, "threshold", 20) >= 20  # below that, Softplus has a jump of some size
    return type(activation) in ACTIVATIONS.values() and 0 <= left_slope <= 1 and smooth


def contraction_of(free: Tensor) -> Tensor:
    """C = 0.9 P (I + P^T P)^(-1/2), up to a rotation: a smooth map from all P onto the C with |C| < 0.9.

    It is the top of the orthonormal factor of [P; I], so rounding cannot lift the norm either.
    """
    if not free.any():  # the same value and gradient, without a factorisation of a freshly swapped wide layer
        return free * CONTRACTION
    identity = torch.eye(len(free), dtype=free.dtype, device=free.device)
    orthonormal, triangle = torch.linalg.qr(torch.cat([free, identity]))
    return orthonormal[: len(free)] * torch.where(triangle.diagonal() < 0, -1, 1) * CONTRACTION


def recurrent_weight(contraction: Tensor) -> Tensor:
    """W = 2 (I + C)^-1 C. As I - W is the Cayley transform of C, its symmetric part is at least I / 19."""
    identity = torch.eye(len(contraction), dtype=contraction.dtype, device=contraction.device)
    return 2 * torch.linalg.solve(identity + contraction, contraction)


class Equilibrium(SolvedLayer):
    """The z that satisfies `z = act(W z + U x + b)`. There is exactly one for every value of the parameters.

    `input` is the `nn.Linear` that holds U and b. W is computed from the free matrix `feedback`, and can be
    read as `recurrent_weight`. A zero `feedback` gives W = 0, and so `act(U x + b)` exactly.

    Args:
        in_features: The size of the last axis of x.
        out_features: The size of the last axis of z.
        activation: `"relu"`, `"relu6"`, `"leaky_relu"`, `"elu"`, `"tanh"`, `"hardtanh"`, `"sigmoid"`,
            `"softplus"`, `"softsign"` or `"identity"`, or such a module with slopes in [0, 1].
        solver, tol, max_iter, strict: As for `FixedPoint`. `"auto"` and `"iterate"` always converge.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        activation: str | nn.Module = "relu",
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int = 5000,
        strict: bool = True,
    ) -> None:
        super().__init__(solver=solver, tol=tol, max_iter=max_iter, strict=strict)
        if min(in_features, out_features) < 1:
            raise UsageError(f"Equilibrium needs positive sizes, not {in_features} and {out_features}.")
        self.in_features, self.out_features = in_features, out_features
        self.activation = _checked(activation)
        self.input = nn.Linear(in_features, out_features)
        self.feedback = nn.Parameter(torch.randn(out_features, out_features) * 0.1 / math.sqrt(out_features))

    @property
    def recurrent_weight(self) -> Tensor:
        """The W of the layer's equation."""
        return recurrent_weight(contraction_of(self.feedback.to(working_dtype(self.feedback.dtype))))

    def forward(self, x: Tensor) -> Tensor:
        require_width(x, self.in_features, self)
        drive = self.input(x)
        with torch.autocast(x.device.type, enabled=False):
            contraction = contraction_of(self.feedback.to(working_dtype(self.feedback.dtype)))
            return respond(self, drive.to(contraction.dtype), contraction).to(drive.dtype)


def respond(layer: Equilibrium, drive: Tensor, contraction: Tensor) -> Tensor:
    """Solve z = act(W z + drive) by Peaceman-Rachford splitting (Winston and Kolter, 2020).

    With y = W z + drive, the equation reads y = C (2 act(y) - y) + (I + C) drive. The reflection 2 act(y) - y
    has slopes in [-1, 1], so this map is a contraction. It is iterated in y - drive, which is as small as z.
    """
    inplace, rows = getattr(layer.activation, "inplace", False), drive.reshape(-1, len(contraction))

    def activation(y: Tensor) -> Tensor:
        return layer.activation.forward(y.clone() if inplace else y)

    def tape(reflected: Tensor) -> Tensor:
        fed = reflected @ contraction.detach().T
        moved = 2 * activation(fed + rows)
        return (reflected + (moved - moved.detach())) @ contraction.T

    problem = Reflection(contraction.detach(), rows.detach(), activation)
    fed, solution = layer._settle(problem, layer.tolerance(drive.dtype), tape)
    layer._accept(solution)
    return activation(fed + rows).reshape(drive.shape)


def _checked(activation: str | nn.Module) -> nn.Module:
    if isinstance(activation, str) and activation.lower() in ACTIVATIONS:
        return ACTIVATIONS[activation.lower()]()
    if not isinstance(activation, nn.Module) or not has_unit_slopes(activation):
        raise UsageError(
            f"Equilibrium needs an activation with slopes in [0, 1], and {activation!r} is not known to have "
            f"them. Choose from {', '.join(ACTIVATIONS)}."
        )
    module = copy.deepcopy(activation)
    if getattr(module, "inplace", False):
        vars(module)["inplace"] = False
    return module
