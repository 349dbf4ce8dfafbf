"""The layers of a module whose input shape is unknown, each with its effective weight."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from lipcheck.errors import ModelError
from lipcheck.formats.checkpoint.accounting import may_be_layer, obstacles
from lipcheck.formats.checkpoint.layouts import Effective
from lipcheck.formats.pytorch.constants import plain
from lipcheck.formats.pytorch.scopes import hooked_weights, joined, layer_name
from lipcheck.graph import Const, ConvGeometry, StoredLayer
from lipcheck.nn import ConvexQP, Equilibrium
from lipcheck.nn.equilibrium import contraction_of, recurrent_weight
from lipcheck.ops.inner import matrix_layer, unknown_layer

_WEIGHT_HOOKS = (SpectralNorm, WeightNorm, prune.BasePruningMethod)
_ENTRYWISE = {"LayerNorm", "RMSNorm"}
_TABLES = {"Embedding", "EmbeddingBag"}
_APPLIES = {
    functional.linear, functional.conv1d, functional.conv2d, functional.conv3d, functional.conv_transpose1d,
    functional.conv_transpose2d, functional.conv_transpose3d,
}  # fmt: skip
_NEEDS_SHAPE = "Give --input-shape, so that the model is read as it runs."


def stored_layers(root: nn.Module, prefix: str = "") -> tuple[StoredLayer, ...]:
    """Call in eval mode, with the module's state preserved."""
    keys = {id(tensor): key for key, tensor in root.named_parameters(prefix)}
    modules = {
        path: (module, dict(_effective_tensors(module)))
        for path, module in root.named_modules(prefix=prefix)
        if "parametrizations" not in path.split(".")
    }
    described = {
        joined(path, name): Effective(tuple(tensor.shape), tensor.dtype, None, None)
        for path, (_, tensors) in modules.items()
        for name, tensor in tensors.items()
    }
    layers: dict[str, StoredLayer] = {}
    for path, (module, tensors) in modules.items():
        if _class_name(module) not in _ENTRYWISE:
            layers |= _layers_of(module, path, tensors, keys, described)
    for key in obstacles([key for key, layer in layers.items() if layer.sources], described):
        reason = f"other tensors that are stored with its weight may add to it. {_NEEDS_SHAPE}"
        layers[key] = replace(layers[key], obstacle=reason)
    return tuple(layers.values())


def _layers_of(
    module: nn.Module,
    path: str,
    tensors: Mapping[str, Tensor],
    keys: Mapping[int, str],
    described: Mapping[str, Effective],
) -> dict[str, StoredLayer]:
    sources = {name: keys.get(id(tensor), joined(path, name)) for name, tensor in tensors.items()}
    layers = {}
    for name, tensor in tensors.items():
        key = joined(path, name)
        if "weight" in name and 2 <= tensor.dim() <= 5 and tensor.is_floating_point():
            own = [each for each in dict.fromkeys((name, name.replace("weight", "bias"))) if each in sources]
            layers[key] = _layer(module, key, tensor, tuple(sources[each] for each in own))
            if name == "weight" and not _is_plain(module) and _applies_another(module, tensor):
                reason = f"it computes the weight that it applies from the one that it stores. {_NEEDS_SHAPE}"
                layers[key] = replace(layers[key], obstacle=reason)
        elif isinstance(module, Equilibrium) and name == "feedback":
            applied = Const(recurrent_weight(contraction_of(plain(tensor).double())))
            layers[key] = matrix_layer(joined(path, "recurrent_weight"), path, applied)
        elif isinstance(module, ConvexQP) and name in ("Q", "A", "G") and tensor.numel():
            layers[key] = matrix_layer(key, path, Const(plain(tensor)))
        elif may_be_layer(key, described):
            layers[key] = unknown_layer(
                key, f"it is not known whether it is a layer's weight. {_NEEDS_SHAPE}"
            )
    if any(isinstance(value, torch.ScriptObject) for value in vars(module).values()):
        layers[path] = unknown_layer(path, "its weights are packed. Check the model before it is quantised.")
    return layers


def _is_plain(module: nn.Module) -> bool:
    """Whether it runs the code of one of torch's own layers."""
    home = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return home is not nn.Module and home.__module__.startswith("torch.nn.modules.")


class _AppliedWeights(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _APPLIES:
            self.seen.append(args[1] if len(args) > 1 else kwargs["weight"])
        return func(*args, **(kwargs or {}))


def _applies_another(module: nn.Module, weight: Tensor) -> bool:
    """Runs a custom layer on a small input, to catch one that scales or standardises its weight first."""
    width = getattr(module, "in_channels", weight.shape[1])
    with _AppliedWeights() as applied, suppress(Exception):
        module(weight.new_ones(1, width, *(4 * size for size in weight.shape[2:])))
    own = [weight, weight.transpose(0, 1)]
    return bool(applied.seen) and not any(each.equal(same) for each in applied.seen for same in own)


def _class_name(module: nn.Module) -> str:
    """For a subclass of one of torch's layers, the name of that layer."""
    own = (kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn.modules."))
    return module.original_name if isinstance(module, torch.jit.ScriptModule) else next(own)  # type: ignore[return-value]


def _effective_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, _WEIGHT_HOOKS):
            hook(module, ())
    hooked = dict(hooked_weights(module))
    parts = {f"{name}_{part}" for name in hooked for part in ("orig", "g", "u", "v", "mask")}
    yield from hooked.items()
    stored = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    yield from ((name, each) for name, each in stored if name not in parts)
    chains: Any = dict(module.named_children()).get("parametrizations")
    if isinstance(chains, nn.ModuleDict):
        yield from ((name, getattr(module, name)) for name in chains)


def _layer(module: nn.Module, key: str, tensor: Tensor, sources: tuple[str, ...]) -> StoredLayer:
    weight, kind = plain(tensor), _class_name(module)
    if not weight.isfinite().all():
        raise ModelError(
            f"'{key}' holds NaN or infinite values, so the model has no bound. "
            "Training may have diverged: use an earlier checkpoint."
        )
    geometry = ConvGeometry.of(module) if isinstance(module, nn.modules.conv._ConvNd) else None
    if weight.dim() == 2:
        op = "embedding" if kind in _TABLES else "linear"
    else:
        op = f"conv{'_transpose' * ('Transpose' in kind)}{weight.dim() - 2}d"
    name = layer_name(key) if key.endswith("weight") else key
    return StoredLayer(name or op, op, tuple(weight.shape), lambda: weight, geometry, sources)
