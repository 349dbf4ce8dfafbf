"""Scales or replaces stored tensors, or refuses where the result would not be the tensor asked for."""

import copy
import math
from collections.abc import Hashable, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lipcheck.errors import RewriteError
from lipcheck.formats.checkpoint.layouts import Effective, effective_tensors
from lipcheck.formats.checkpoint.store import Edits, StateDict, in_memory
from lipcheck.formats.model import Change, not_stored
from lipcheck.nn.edits import Edits as LentEdits
from lipcheck.nn.edits import unhook

MOST_ROUNDING = 0.01
"""The error allowed in a scaled tensor, as a share of its length. bfloat16 alone can cost 0.004."""

_BLOCK = 2**16


def edits_for(changes: Mapping[str, Change], tensors: Mapping[str, Effective]) -> Edits:
    """What to do to the stored tensors so that the named effective ones are changed."""
    edits: dict[Hashable, Change] = {}
    for name, change in changes.items():
        if _is_nothing(change):
            continue
        for address, edit in _edits_of(name, tensors.get(name) or not_stored(name), change).items():
            if not agree(edits.setdefault(address, edit), edit):
                raise _shared(name)
    return edits


def _edits_of(name: str, tensor: Effective, change: Change) -> Edits:
    if tensor.is_normalized:
        raise RewriteError(
            f"'{name}' is under spectral_norm, where one pass in training mode would undo any change. Bake "
            "it in with torch.nn.utils.remove_spectral_norm or parametrize.remove_parametrizations, and "
            "save the model again."
        )
    if tensor.lever is None or tensor.assign is None:
        raise _parametrized(name)
    if isinstance(change, Tensor):
        if tuple(change.shape) != tensor.shape:
            raise RewriteError(f"'{name}' has the shape {tensor.shape}, not {tuple(change.shape)}.")
        return tensor.assign(change.detach().double())
    if not 0 < change < math.inf:
        raise RewriteError(f"'{name}' would be multiplied by {change}. Choose a nearer target.")
    return {tensor.lever: change}


def _is_nothing(change: Change) -> bool:
    return not isinstance(change, Tensor) and change == 1


def agree(one: Change, other: Change) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one is other or torch.equal(one, other)
    return not (isinstance(one, Tensor) or isinstance(other, Tensor)) and one == other


def stored_among(tensors: Mapping[str, Effective], name: str) -> Tensor:
    if (read := (tensors.get(name) or not_stored(name)).read) is None:
        raise _parametrized(name)
    return read()


def _parametrized(name: str) -> RewriteError:
    return RewriteError(
        f"'{name}' is computed by a parametrization that no stored tensor scales. Bake it in with "
        "torch.nn.utils.parametrize.remove_parametrizations, and save the model again."
    )


def _shared(name: str) -> RewriteError:
    return RewriteError(
        f"'{name}' shares its memory with entries that need another change. Untie it with .clone(), "
        "and save the model again."
    )


def changed(name: str, tensor: Tensor, change: Change) -> Tensor:
    """The scaled tensor or the new value, in the dtype and on the device of the old one."""
    if not isinstance(change, Tensor):
        return scaled(name, tensor, change)
    if change.dtype != torch.bool:  # which only a pruning mask is
        _require_dense_floats(name, tensor)
    result = change.detach().to(tensor).contiguous()
    if result.shape != tensor.shape or not result.double().isfinite().all():
        raise RewriteError(
            f"The new value of '{name}' does not fit its shape and {tensor.dtype}. Save the model in a "
            "wider dtype."
        )
    return result


def _require_dense_floats(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        kind = tensor.layout if tensor.is_floating_point() else tensor.dtype
        raise RewriteError(f"'{name}' is stored as {kind}, which cannot be scaled. Use dense float weights.")


def scaled(name: str, tensor: Tensor, factor: float) -> Tensor:
    """The product, rounded to the tensor's dtype. It works in blocks, to need little memory."""
    _require_dense_floats(name, tensor)
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    length = error = 0.0
    for old, new in zip(tensor.reshape(-1).split(_BLOCK), result.view(-1).split(_BLOCK), strict=True):
        exact = old.double()
        new.copy_(exact * factor)
        off = new.double() / factor - exact
        if not exact.sum().isfinite():  # an attention mask keeps its infinities
            finite = exact.isfinite()
            exact, off = exact[finite], off[finite]
        length, error = math.hypot(length, exact.norm()), math.hypot(error, off.norm())
    if not error <= max(MOST_ROUNDING, torch.finfo(tensor.dtype).eps) * length:
        raise RewriteError(
            f"Multiplying '{name}' by {factor:.3g} would {'overflow' if factor > 1 else 'underflow'} "
            f"{tensor.dtype}. Choose a nearer target, or save the model in a wider dtype."
        )
    return result


@torch.no_grad()
def scale_in_place(groups: Iterable[StateDict], edits: Edits) -> None:
    """For tensors in memory. Writing into them keeps every tie and view."""
    targets = {stored.address: stored for group in groups for stored in group.values()}
    results = []
    for address, change in edits.items():
        name, tensor = targets[address].name, targets[address].as_addressed(targets[address].read())
        results.append((name, tensor, changed(name, tensor, change)))
    for name, tensor, result in results:
        try:
            tensor.copy_(result)
        except RuntimeError as error:  # an expanded tensor
            raise _shared(name) from error
    for name, tensor, result in results:
        if not torch.equal(tensor, result):
            raise _shared(name)


def scale_tensors(tensors: Mapping[str, Tensor], changes: Mapping[str, Change]) -> None:
    (state,) = in_memory({"": tensors}).values()
    scale_in_place([state], edits_for(changes, effective_tensors(state)))


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    return tensors | dict(module.named_buffers(remove_duplicate=False))


def stored_in(module: nn.Module, name: str) -> Tensor:
    """The named tensor of a module, as eval mode uses it. The module stays as it is."""
    if name not in (tensors := _tensors_of(module)):
        owner, _, leaf = name.rpartition(".")
        if (layer := dict(module.named_modules(remove_duplicate=False)).get(owner)) is None:
            not_stored(name)
        _bake(layer := scaled_module(layer, {}), leaf)
        tensors = {f"{owner}.{key}".removeprefix("."): each for key, each in _tensors_of(layer).items()}
    return stored_among(effective_tensors(in_memory({"": tensors})[""]), name)


def scale_module(module: nn.Module, changes: Mapping[str, Change]) -> None:
    """A weight that is normalised afresh at each call would undo its change, so it becomes a plain one."""
    owners = dict(module.named_modules(remove_duplicate=False))
    for name, change in changes.items():
        owner, _, leaf = name.rpartition(".")
        if not _is_nothing(change) and owner in owners:
            _bake(owners[owner], leaf)
    scale_tensors(_tensors_of(module), changes)
    in_use = {
        each for layer in module.modules() for each in vars(layer).values() if isinstance(each, LentEdits)
    }
    for layer in module.modules():
        unhook(layer, in_use)
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm | BasePruningMethod):
                hook(layer, ())


def scaled_module(module: nn.Module, changes: Mapping[str, Change]) -> nn.Module:
    """A deep copy with each named tensor scaled or replaced. Raises RewriteError."""
    # Hooks leave their computed weight behind as an attribute, and torch refuses to copy those.
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        duplicate = copy.deepcopy(module, computed)
    except (RuntimeError, TypeError) as error:
        raise RewriteError(
            f"The module cannot be copied ({error}). Save its state dict, and rescale that file."
        ) from error
    scale_module(duplicate, changes)
    return duplicate


def _bake(layer: nn.Module, leaf: str) -> None:
    if parametrize.is_parametrized(layer, leaf):
        steps = layer.get_submodule(f"parametrizations.{leaf}").eval()
        if [type(step).__name__ for step in steps.children()] != ["_WeightNorm"]:
            # A deep copy shares its generated class with the original, and removal edits that class.
            shared = type(layer)
            layer.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
            parametrize.remove_parametrizations(layer, leaf)
    for hook in list(layer._forward_pre_hooks.values()):
        if isinstance(hook, SpectralNorm) and hook.name == leaf:
            nn.utils.remove_spectral_norm(layer, leaf)
            # torch leaves this hook behind, and it would go on asking for weight_orig.
            for key, wrapped in list(layer._load_state_dict_pre_hooks.items()):
                if getattr(getattr(wrapped, "hook", None), "fn", None) is hook:
                    del layer._load_state_dict_pre_hooks[key]
