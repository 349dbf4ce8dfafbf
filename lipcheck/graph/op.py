"""What an operator must say about itself, and what it is told about where it stands."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import TYPE_CHECKING, ClassVar, Literal

from torch import Tensor

from lipcheck.graph.box import EVERYTHING, Box, Shape
from lipcheck.graph.choices import NO_CHOICES, Choices
from lipcheck.rounding import Number

if TYPE_CHECKING:
    from lipcheck.ops.lowering import Lowering, Variable

Obstacle = Literal["unbounded", "unsupported"]


class NoBound(Exception):
    """Raised by a rule: the operator has no finite constant here, or we cannot prove one."""

    def __init__(self, status: Obstacle, reason: str, *, range_helps: bool = False) -> None:
        super().__init__(status, reason)
        self.status, self.reason, self.range_helps = status, reason, range_helps


@dataclass(frozen=True, eq=False)
class Near:
    """Within `radius`, in l2, of some point of the box `centre`. The radius broadcasts to that box."""

    centre: Box
    radius: Tensor


class Expansion:
    """f(x + d) = f(x) + J d + r for d in a ball. Tensors are flat, with a row for each ball."""

    gain: Tensor
    """Of f in the ball."""
    error: Tensor
    """Rounding moves `adjoint` by at most this times |c|."""

    def adjoint(self, c: Tensor) -> Tensor:
        raise NotImplementedError

    def bend(self, c: Tensor) -> Tensor:
        """|c . r| is at most this times |d|^2."""
        raise NotImplementedError

    def map(self, fn: Callable[[Tensor], Tensor]) -> Expansion:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Site:
    shapes: tuple[Shape, ...]
    boxes: tuple[Box, ...]
    output_shape: Shape
    choices: Choices = NO_CHOICES
    """The free numbers of this rule, at this node."""
    body_bounds: Mapping[object, Decimal | NoBound] = field(default_factory=dict)
    """For an operator that holds graphs, the l2 bound of each that it lists in `bodies`."""
    near: Near | None = None
    """Also holds the first input, and every point between two values of it."""

    def at(self, *steps: str | int) -> Site:
        """A rule that needs several norms asks for each at a place of its own."""
        return replace(self, choices=self.choices.at(*steps))

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def box(self) -> Box:
        return self.boxes[0]


class Op:
    """An operator of the graph. `run` and `gains` are enough; the other rules only tighten or save time.

    Below, dx and dy are differences of inputs and outputs inside the site's boxes, and J is any Jacobian
    there. Tensors given to the rules are float64 on the CPU.
    """

    kind: ClassVar[str]
    """linear, affine, activation, norm, pool, join, product, move, recurrent, implicit or other."""

    label: str
    """The operator's name in reports."""

    orthogonal: ClassVar[bool] = False
    """Whether the inputs' contributions add as squares: |dy|^2 <= sum of (gain_i |dx_i|)^2."""

    selects: ClassVar[bool] = False
    """Whether each output entry follows one input at a time, so that l-infinity takes the largest term."""

    is_monotone: ClassVar[bool] = False
    """Whether no output entry falls as an input entry rises, where `lower` spells that with differences."""

    is_settled_by_signs: ClassVar[bool] = False
    """Whether its rules gain nothing from narrower inputs than its own neurons ask for."""

    nested: ClassVar[str | None] = None
    """The field that holds a graph with stored tensors of its own."""

    precision: ClassVar[float] = 1e-13
    """How far, relatively, `run` in float64 may be from the real result. Observed slopes allow for it."""

    def run(self, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def for_stacks(self) -> Callable[[Tensor], Tensor] | None:
        """`run` for one input with a new first axis, where that needs no `torch.vmap`."""
        return None

    def run_error(self, output: Tensor, *inputs: Tensor) -> Tensor:
        """How far each entry of a float64 `run` may be from the real result at slightly rounded inputs.

        An operator overrides this if its output can be far smaller than the terms that it is made of.
        """
        return self.precision * output.abs()

    def shape_for(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def gains(self, site: Site) -> Sequence[Number]:
        """One number for each input, with |dy| <= sum of gain_i |dx_i| in l2. Raises NoBound."""
        raise NotImplementedError

    def image(self, site: Site) -> Box:
        """A box that holds every output."""
        return EVERYTHING

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        """Spells the operator exactly, in affine maps and functions of one variable. Raises NoBound."""
        raise NoBound("unsupported", "has no linear bound")

    def expansion(self, near: Near) -> Expansion | None:
        """For one input, around single points, which are stacked on a new first axis."""
        return None

    def multiplications(self, shapes: Sequence[Shape], output_shape: Shape) -> int:
        """Roughly, to run it once. Effort is planned from this, so that results repeat."""
        return math.prod(output_shape)

    def weighted_gains(self, site: Site, weight: Tensor) -> Sequence[Number] | None:
        """The gains of sqrt(weight) * y, for a weight in [0, 1] that broadcasts to y."""
        return None

    def channel_gain(self, shape: Shape, rank: int) -> Number | None:
        """g with |dy| <= g |dx| in each channel by itself, where the last `rank` axes are positions."""
        return None

    def pull_squares(self, site: Site, weight: Tensor) -> Sequence[Tensor] | None:
        """Weights w_i such that sqrt(weight) * y has gain 1 in each sqrt(w_i) * x_i."""
        return None

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor | None:
        """At least sum of |J_i| radius_i, entry by entry. The caller allows for the rounding of sums."""
        return None

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor] | None:
        """At least |J_i|' weight for each input. The caller allows for the rounding of sums."""
        return None
