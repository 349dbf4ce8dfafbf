"""Holds linear layers at a norm during training, and bakes that into weights with a proof afterwards."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.utils import parametrize

from lipcheck.errors import ModelError, UsageError
from lipcheck.nn.edits import Editable, Edits, unhook
from lipcheck.nn.implicit import working_dtype
from lipcheck.nn.operators import InputShape, Operator, Weight, operators_of
from lipcheck.search.norms.power import evaluating, power_iteration

Module = TypeVar("Module", bound=nn.Module)

_FIRST_MARGIN = 1e-5


class NormConstraint(Editable):
    """The parametrization W -> W target / |W v|, where the unit `vector` v tracks W's top direction."""

    vector: Tensor

    def __init__(self, weight: Tensor, operators: Sequence[Operator], target: float) -> None:
        super().__init__()
        self.operators, self.target, self.edits = tuple(operators), target, Edits()
        self.register_buffer("vector", self._top_direction(weight))

    def _top_direction(self, weight: Tensor) -> Tensor:
        operator, precise = self.operators[0], weight.detach().to(working_dtype(weight.dtype))
        with torch.autocast(weight.device.type, enabled=False):
            start = power_iteration(
                lambda x: operator.apply(x, precise),
                operator.shape,
                tol=1e-4,
                max_iter=100,
                dtype=precise.dtype,
                device=precise.device,
            )
        return start.vector.detach().to(weight.dtype)

    def take_edits(self) -> None:
        if self.edits.lent and (stored := self.edits.apply()) is not None:
            self.vector.data.copy_(self._top_direction(stored))

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.take_edits()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}vector" in state_dict:
            self.edits.lent.clear()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def right_inverse(self, weight: Tensor) -> Tensor:
        """Torch calls this for `layer.weight = ...`, and once when the constraint is registered."""
        if self.edits.depth == 0:
            self.edits.lent.clear()
            self.vector.data.copy_(self._top_direction(weight))
        return weight

    def extra_repr(self) -> str:
        return f"target={self.target}"

    def forward(self, weight: Tensor) -> Tensor:
        self.take_edits()
        held = self._held(weight)
        self.edits.lend(held, weight)
        return held

    def _held(self, weight: Tensor) -> Tensor:
        device = weight.device.type
        if weight.dtype.itemsize < 4:
            return self._held(weight.float()).to(weight.dtype)
        if torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self._held(weight)
        if self.training and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self._held(weight.clone())
        if self.training:
            return _PowerStep.apply(weight, self.vector, self.operators[0], self.target)
        # An average of models, or rounding to 16 bits, changes its length.
        vector = self.vector.to(weight.dtype)
        sigma = vector_norm(self.operators[0].apply(vector / vector_norm(vector), weight))
        return weight * (self.target / torch.threshold(sigma, 0.0, self.target))

    def proved(self, weight: Tensor) -> Tensor:
        """The weight, scaled down if need be until its norm is proved to meet the target in its own dtype."""
        scaled, factor, margin = weight, 1.0, _FIRST_MARGIN
        while (norm := max(op.proved_norm(scaled) for op in self.operators)) > self.target:
            factor *= self.target / norm / (1 + margin)
            scaled, margin = (weight.double() * factor).to(weight.dtype), 4 * margin
        return scaled


class _PowerStep(torch.autograd.Function):
    """Moves v to W'u, normalised, for u = W v / |W v|, and returns W target / sigma for sigma = |W'u|.

    |W v| itself would be far too low after an update that is large beside W, as on a head that starts small.
    With S the gradient of sigma = u'W v in W, a gradient G of the result is (G - S <G, W> / sigma) target /
    sigma in W, which takes few passes over W.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, kept: Tensor, operator: Operator, target: float) -> Tensor:
        vector = kept.to(weight.dtype, copy=True).requires_grad_()
        with torch.enable_grad():
            image = operator.apply(vector, weight.detach())
        left = image.detach() / torch.threshold(vector_norm(image.detach()), 0.0, 1.0)
        (step,) = torch.autograd.grad(image, vector, left)
        sigma = torch.threshold(vector_norm(step), 0.0, target)
        factor = target / sigma
        # A trace of the old vector keeps it alive while the weight is zero.
        step.add_(vector, alpha=1e-15)
        kept.copy_(step.div_(vector_norm(step)))
        # For a dense layer S has rank one, and is kept as its two factors.
        ctx.slope = (left.mT, step)
        if operator.geometry and ctx.needs_input_grad[0]:
            with torch.enable_grad():
                free = weight.detach().requires_grad_()
                ctx.slope = torch.autograd.grad(operator.apply(step, free), free, left)
        ctx.factor, ctx.sigma = factor, sigma
        ctx.save_for_backward(weight)
        return weight * factor

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (weight,), (left, *right) = ctx.saved_tensors, ctx.slope
        scaled = gradient * ctx.factor
        along = torch.dot(scaled.reshape(-1), weight.reshape(-1)).div_(ctx.sigma)
        return scaled.addcmul_(left, along * right[0] if right else along, value=-1), None, None, None


def constrain(model: Module, *, layer_target: float, input_shape: InputShape) -> Module:
    """Hold every dense, convolution and transposed convolution layer at the l2 norm `layer_target`.

    Each forward pass in training mode takes one power step on the layer's real operator and scales its
    weight by target / sigma, with gradients flowing through sigma. That estimate lags behind the true norm,
    so call `freeze` when training is done. The model is changed in place and returned.
    Initialising or assigning a layer's weight afterwards sets the stored weight.

    Args:
        model: Any module. Its parameters stay the same objects, so an optimiser made earlier still works.
        layer_target: The norm of each layer. Skips, activations and BatchNorm are not constrained.
        input_shape: With the batch axis, or a list of such shapes for several inputs.
    """
    if not isinstance(layer_target, int | float) or not 0 < layer_target < math.inf:
        raise UsageError(f"layer_target must be a positive finite number, not {layer_target!r}.")
    if _constraints_in(model):
        raise UsageError("The model is already constrained. Call freeze before you constrain it again.")
    constraints = {}
    for weight, operators in operators_of(model, input_shape).items():
        if weight.attribute in vars(weight.layer):
            raise UsageError(
                f"A hook computes the weight of '{weight.name}'. Remove it first, with torch.nn.utils."
                "remove_spectral_norm, remove_weight_norm or prune.remove."
            )
        constraints[weight] = NormConstraint(_value_of(weight), operators, float(layer_target))
    if not constraints:
        raise UsageError("The model has no dense or convolution layer to constrain.")
    for weight, constraint in constraints.items():
        constraint.edits.enter()
        parametrize.register_parametrization(weight.layer, weight.attribute, constraint)
        constraint.edits.leave()
        for user in _users_of(weight.layer, model):
            user.register_forward_pre_hook(constraint.edits.enter, prepend=True)
            user.register_forward_hook(constraint.edits.leave, always_call=True)
    return model


def freeze(model: Module) -> Module:
    """Turn each constrained layer back into a plain one whose norm is proved to be at most its target.

    The proof is for the stored dtype and the input shape given to `constrain`. A layer whose true norm ran
    ahead of the estimate is scaled down, so evaluate the model after this call. It is changed in place and
    returned.
    """
    constraints = _constraints_in(model)
    if not constraints:
        raise UsageError("The model has no constrained layer. Call lipcheck.nn.constrain before training.")
    values = {weight: constraint.proved(_value_of(weight)) for weight, constraint in constraints.items()}
    uses = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    for weight, value in values.items():
        _make_plain(weight.layer, weight.attribute, value, uses)
    for module in model.modules():
        unhook(module)
    return model


def _users_of(layer: nn.Module, model: nn.Module) -> list[nn.Module]:
    """The modules whose forward pass reads the layer's weight. Attention never calls its last layer."""
    attentions = (each for each in model.modules() if isinstance(each, nn.MultiheadAttention))
    return [layer, *(each for each in attentions if each.out_proj is layer)]


def _constraints_in(model: nn.Module) -> dict[Weight, NormConstraint]:
    return {
        Weight(name, layer, attribute): step
        for name, layer in model.named_modules()
        if parametrize.is_parametrized(layer)
        for attribute, stack in layer.get_submodule("parametrizations").named_children()
        for step in stack.children()
        if isinstance(step, NormConstraint)
    }


def _value_of(weight: Weight) -> Tensor:
    with evaluating(weight.layer):
        value = getattr(weight.layer, weight.attribute).detach()
    if not value.isfinite().all():
        raise ModelError(
            f"The weight of '{weight.name}' holds NaN or infinite values. "
            "Training may have diverged: use an earlier checkpoint."
        )
    return value


def _make_plain(layer: Any, attribute: str, value: Tensor, uses: Counter[int]) -> None:
    # A deep copy shares its parametrized class with the original, and torch edits that class on removal.
    shared = type(layer)
    layer.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
    stack = layer.parametrizations[attribute]
    parametrize.remove_parametrizations(layer, attribute, leave_parametrized=not stack.is_tensor)
    plain = getattr(layer, attribute)
    if isinstance(plain, nn.Parameter) and uses[id(plain)] > 1:
        # Whatever else holds this parameter used it unscaled, or with a scale of its own.
        setattr(layer, attribute, nn.Parameter(value, plain.requires_grad))
    else:
        plain.data = value
