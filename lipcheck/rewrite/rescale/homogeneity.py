"""How a positive factor passes through each operator, so that every value is only scaled.

Each value and stored tensor has a factor, and inputs have the factor 1. A layer multiplies its input's factor
by its weight's, and its bias takes the result. A homogeneous operator passes on the one factor that its
inputs must share, and products and powers combine theirs. Any other operator needs its inputs as they were.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lipcheck.graph import Const, Graph, Node, Value
from lipcheck.graph.constants import every_constant
from lipcheck.ops import (
    Activation,
    Add,
    Affine,
    BatchNorm,
    Constant,
    Copying,
    Extremum,
    Length,
    MatMul,
    MaxPool,
    Mul,
    Op,
    Resample,
    Sort,
    Sum,
)
from lipcheck.ops.implicit import MonotoneEquilibrium
from lipcheck.rewrite.rescale.equations import Equations, LinearForm, combine

_HOMOGENEOUS = (Copying, Add, Extremum, Resample, Sum, MaxPool, Sort, Length)
_SQUASHING = {"softmax", "log_softmax", "sigmoid", "log_sigmoid", "tanh"}


def weight_of(op: Op) -> Const | None:
    """The weight of a layer whose output is scaled by c when its weight and its bias are."""
    is_layer = op.kind == "linear" or (isinstance(op, MonotoneEquilibrium) and op.homogeneous)
    return op.weight if is_layer else None  # type: ignore[attr-defined]


def scale_of(op: Op) -> Const | None:
    """An entrywise scale, such as a norm's gamma. It can stand in where no layer can take a factor."""
    return op.gamma if isinstance(op, BatchNorm) else op.scale if isinstance(op, Affine) else None


def _is_homogeneous(op: Op) -> bool:
    return isinstance(op, _HOMOGENEOUS) or (isinstance(op, Activation) and op.curve.homogeneous)


def _is_product(op: Op) -> bool:
    return isinstance(op, Mul | MatMul)


def _exponent(op: Op) -> float | None:
    """The p of x ** p, which turns a factor c into c ** p."""
    exponent = op.curve.parameters.get("exponent") if isinstance(op, Activation) else None
    return None if exponent is None else float(exponent)


def _passes_a_factor(op: Op) -> bool:
    follows = isinstance(op, Affine | BatchNorm | Constant) or weight_of(op) is not None
    return follows or _is_homogeneous(op) or _is_product(op) or _exponent(op) is not None


def _treats_entries_alike(op: Op) -> bool:
    """Behind a scale or shift that differs between entries, flatter scores can pick another winner."""
    if isinstance(op, Affine):
        return all(len(const.tensor.unique()) <= 1 for const in (op.scale, op.shift) if const)
    return isinstance(op, Copying)


def scaled_values(graph: Graph) -> tuple[Value, ...]:
    """The outputs, or the logits in place of those that a final softmax, sigmoid or tanh makes."""
    inner: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.output in inner or not _treats_entries_alike(node.op):
            inner.update(node.inputs)
    squashed: set[Value] = set()
    ends: list[Value] = []
    for node in graph.nodes:
        is_final_squash = node.op.label in _SQUASHING and node.output not in inner
        if is_final_squash or not squashed.isdisjoint(node.inputs):
            ends += node.inputs
            squashed.add(node.output)
    return tuple(dict.fromkeys(value for value in (*ends, *graph.outputs) if value not in squashed))


def scales_logits(graph: Graph) -> bool:
    return set(scaled_values(graph)) != set(graph.outputs)


class ScaleConstraints:
    """The equations under which all of `ends` are scaled by one factor, alpha, and `fixed` stay as they are.

    The operators in `frozen` keep their constants. Entrywise scales change only if `scales` allows.
    """

    def __init__(
        self,
        graph: Graph,
        ends: Sequence[Value],
        fixed: Iterable[Value],
        frozen: Iterable[Op],
        *,
        scales: bool,
    ) -> None:
        self.equations, self._scales = Equations(), scales
        self.layers: dict[Node, str] = {}
        """The nodes that may take a factor, with the stored tensor that takes it."""
        self._forms: dict[Value, LinearForm] = {value: {} for value in graph.inputs}
        for node in graph.nodes:
            self._forms[node.output] = self._pass(node, [self._forms[value] for value in node.inputs])
        for value in fixed:
            self.equations.equate(self._forms[value], {})
        for op in frozen:
            self._freeze(op)
        for source in (source for layer in graph.unplaced for source in layer.sources):
            self.equations.equate(self.equations.unknown(source), {})
        self.alpha = self.equations.reduced(self._shared([self._forms[value] for value in ends]))

    def _pass(self, node: Node, inputs: list[LinearForm]) -> LinearForm:
        op = node.op
        if weight := weight_of(op):
            return self._follow(op.bias, self._scaled(node, weight, inputs[0]))  # type: ignore[attr-defined]
        if isinstance(op, Affine):
            return self._follow(op.shift, self._scaled(node, op.scale, inputs[0]))
        if isinstance(op, BatchNorm):
            # The variance stays: eps is added to it, and is no stored tensor that could follow.
            self._follow(op.var, {})
            return self._follow(op.beta, self._scaled(node, op.gamma, self._follow(op.mean, inputs[0])))
        if isinstance(op, Constant):
            return self._follow(op.const, self.equations.unknown(node))
        if _is_homogeneous(op):
            return self._shared(inputs)
        if _is_product(op):
            return combine(*((1, form) for form in inputs))
        if (exponent := _exponent(op)) is not None:
            return combine((exponent, inputs[0]))
        self._freeze(op)
        return self._shared([{}, *inputs])

    def _factor(self, const: Const) -> LinearForm:
        return self.equations.unknown(const.source) if const.source else {}

    def _scaled(self, node: Node, const: Const | None, form: LinearForm) -> LinearForm:
        if const is None or const.source is None:
            return form
        if self._scales or weight_of(node.op):
            self.layers[node] = const.source
        else:
            self.equations.equate(self._factor(const), {})
        return self.equations.reduced(combine((1, form), (1, self._factor(const))))

    def _follow(self, const: Const | None, form: LinearForm) -> LinearForm:
        """A constant that is added to a value takes its factor, unless it holds only zeros and infinities."""
        if const and not ((const.tensor == 0) | const.tensor.isinf()).all():
            self.equations.equate(self._factor(const), form)
        return form

    def _shared(self, forms: Sequence[LinearForm]) -> LinearForm:
        for form in forms[1:]:
            self.equations.equate(form, forms[0])
        return forms[0]

    def _freeze(self, op: Op) -> None:
        for const in every_constant(op):
            self._follow(const, {})


def obstacle_to_scaling(graph: Graph, ends: Sequence[Value]) -> str:
    """Why alpha is held at 1: what lies nearest the output along a path that has no layer."""
    bare = set(ends)
    for node in reversed(graph.nodes):
        op = node.op
        const = weight_of(op) or scale_of(op)
        if node.output not in bare or (const and const.source):
            continue
        if not _passes_a_factor(op):
            return f"'{node.name}' ({op.label}) does not pass a factor on, and no layer follows it"
        bare.update(node.inputs)
    if not bare.isdisjoint(graph.inputs):
        return "the input reaches the output along a path with no stored weight to scale, such as a skip"
    return (
        "each layer that could take the factor is held by a tensor that it shares, by a bias that is not "
        "stored, or by an output or a nonlinear branch that needs its result as it is"
    )
