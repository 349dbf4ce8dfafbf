"""The layers of a module whose input shape is unknown, each with its effective weight."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lipcheck.errors import ModelError
from lipcheck.formats.checkpoint.accounting import may_be_layer, obstacles
from lipcheck.formats.checkpoint.layouts import Effective
from lipcheck.formats.checkpoint.tables import declared_tables
from lipcheck.formats.pytorch.constants import plain
from lipcheck.formats.pytorch.dispatch import EagerDispatchMode
from lipcheck.formats.pytorch.schemas import schema_of
from lipcheck.formats.pytorch.scopes import hooked_weights, joined, layer_name
from lipcheck.formats.pytorch.tape import tensors_in
from lipcheck.graph import Const, ConvGeometry, StoredLayer
from lipcheck.nn import ConvexQP, Equilibrium
from lipcheck.nn.equilibrium import contraction_of, recurrent_weight
from lipcheck.ops.inner import matrix_layer, unknown_layer

_WEIGHT_HOOKS = (SpectralNorm, WeightNorm, prune.BasePruningMethod)
_ENTRYWISE = {"LayerNorm", "RMSNorm"}
_TABLES = {"Embedding", "EmbeddingBag"}
_KNOWN_CODE = ("torch.nn.modules.", "lipcheck.nn.")
_COPIES = {"clone", "_to_copy", "_unsafe_view"}
_PRODUCTS = {
    "linear", "matmul", "mm", "addmm", "bmm", "mv", "convolution", "_convolution", "conv1d", "conv2d",
    "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
}  # fmt: skip
_NEEDS_SHAPE = "Give --input-shape, so that the model is read as it runs."


def stored_layers(
    root: nn.Module, prefix: str = "", tables: Iterable[str] | None = None
) -> tuple[StoredLayer, ...]:
    """Call in eval mode, with the module's state preserved.

    With `tables`, the globs of --table, any other table that custom code can reach may be a dense layer.
    """
    keys = {id(tensor): key for key, tensor in root.named_parameters(prefix)}
    registered = {*keys, *map(id, root.buffers())}
    modules = {
        path: (module, dict(_attributes(module, registered)) | dict(_effective_tensors(module)))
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
    declared = declared_tables(described, tables or ())
    layers = {key: each for key, each in layers.items() if key not in declared or each.op == "embedding"}
    custom = tuple(f"{path}." * bool(path) for path, (module, _) in modules.items() if not _is_plain(module))
    for key, layer in layers.items():
        if tables is not None and layer.op == "embedding" and key not in declared and key.startswith(custom):
            layers[key] = replace(layer, op="linear", in_doubt="table")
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
            if not _is_plain(module) and layers[key].op != "embedding":
                reason = f"its code is not seen to apply the weight as it is stored. {_NEEDS_SHAPE}"
                obstacle = None if _applies_as_stored(module, tensor) else reason
                oriented = tensor.dim() > 2 or isinstance(module, nn.Linear)
                layers[key] = replace(layers[key], obstacle=obstacle, oriented=oriented)
        elif isinstance(module, Equilibrium) and name == "feedback":
            applied = Const(recurrent_weight(contraction_of(plain(tensor).double())))
            layers[key] = matrix_layer(joined(path, "recurrent_weight"), path, applied)
        elif isinstance(module, ConvexQP) and name in ("Q", "A", "G") and tensor.numel():
            layers[key] = matrix_layer(key, path, Const(plain(tensor)))
        elif may_be_layer(key, described):
            layers[key] = unknown_layer(
                key, f"it is not known whether it is a layer's weight. {_NEEDS_SHAPE}"
            )
    if isinstance(module, torch.jit.ScriptModule):
        layers[path] = unknown_layer(path, f"its TorchScript code may hold or change weights. {_NEEDS_SHAPE}")
    elif any(isinstance(value, torch.ScriptObject) for value in vars(module).values()):
        layers[path] = unknown_layer(path, "its weights are packed. Check the model before it is quantised.")
    return layers


def _is_plain(module: nn.Module) -> bool:
    """Whether it runs the code of one of torch's layers, or of lipcheck's."""
    home = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return home is not nn.Module and home.__module__.startswith(_KNOWN_CODE)


class _Uses(EagerDispatchMode):
    """Notes the operators that compute with a weight."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.forms = [weight.flatten(), weight.transpose(0, 1).flatten()]
        self.seen: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tensors = schema_of(func).name, tensors_in([args, kwargs])
        if not func.is_view and name not in _COPIES and any(map(self._is_weight, tensors)):
            self.seen.add(name)
        return func(*args, **(kwargs or {}))

    def _is_weight(self, tensor: Tensor) -> bool:
        return tensor.numel() == len(self.forms[0]) and any(map(tensor.flatten().equal, self.forms))


def _applies_as_stored(module: nn.Module, weight: Tensor) -> bool:
    """Runs a custom layer on small inputs, to see that its weight goes into products and nothing else."""
    uses, generator = _Uses(weight), torch.Generator().manual_seed(0)
    for width in {getattr(module, "in_channels", weight.shape[1]), weight.shape[0]}:
        x = torch.randn(1, width, *(4 * size for size in weight.shape[2:]), generator=generator).to(weight)
        with uses, suppress(Exception):
            module(x)
    return bool(uses.seen) and uses.seen <= _PRODUCTS


def _class_name(module: nn.Module) -> str:
    """For a subclass of one of torch's layers, the name of that layer."""
    own = (kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn.modules."))
    return module.original_name if isinstance(module, torch.jit.ScriptModule) else next(own)  # type: ignore[return-value]


def _attributes(module: nn.Module, registered: set[int]) -> Iterator[tuple[str, Tensor]]:
    """The tensors that it holds besides its parameters and buffers."""
    for name, value in vars(module).items():
        for place, tensor in enumerate(tensors_in(value)):
            if id(tensor) not in registered and name != "_flat_weights":
                yield name if tensor is value else f"{name}[{place}]", tensor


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
