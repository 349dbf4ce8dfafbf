"""The weight that a layer really uses, where spectral_norm, weight_norm or pruning stores it in parts."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.formats.checkpoint.power_vectors import possible_axes, unfolded
from lipcheck.formats.checkpoint.store import Edits, StateDict, Stored
from lipcheck.formats.model import Change
from lipcheck.graph import Shape
from lipcheck.rounding import error_of

COMPUTED_ERROR = 1e-7
"""At least the relative error in the norm of a weight that is put together here, in float64."""

_ALIGNED = 0.9
_MAIN_PART = re.compile(
    r"(?P<owner>(?:.*\.)?)parametrizations\.(?P<leaf>\w+)\.original0?|(?P<name>.+)_(?P<suffix>orig|bar|g)"
)


@dataclass(frozen=True, eq=False)
class Effective:
    """A tensor as its layer uses it in eval mode."""

    shape: Shape
    dtype: torch.dtype
    read: Callable[[], Tensor] | None
    """None where only the model's code can compute it."""
    lever: Hashable | None
    """The address of the stored tensor that scales it, if there is one."""
    error: Callable[[], float] = lambda: 0.0
    """At least the relative error in the norm of what `read` gives."""
    assign: Callable[[Tensor], Edits] | None = None
    """What to store so that it takes a new value."""
    is_normalized: bool = False
    """By spectral_norm, which a forward pass in training mode does afresh."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def double(self) -> Tensor:
        assert self.read is not None
        return self.read().double()


def effective_tensors(state: StateDict) -> dict[str, Effective]:
    """The state dict as it would be with plain weights, in the same order."""
    tensors = {key: _plain(stored) for key, stored in state.items()}
    places = {key: place for place, key in enumerate(state)}
    # Longest first: the parts of a weight may have been pruned or normalised in their turn.
    pending = sorted(filter(_MAIN_PART.fullmatch, state), key=len)
    while pending:
        key = pending.pop()
        if key in tensors and (joined := _join(key, tensors)):
            name, effective, parts = joined
            if name in tensors and name not in parts:
                continue  # Stored both whole and in parts, it has two readings. The parts stay in sight.
            for part in parts:
                tensors.pop(part, None)
            tensors[name], places[name] = effective, places[key]
            pending += [name] if _MAIN_PART.fullmatch(name) else []
    return {key: tensors[key] for key in sorted(tensors, key=places.__getitem__)}


def _plain(stored: Stored) -> Effective:
    def assign(value: Tensor) -> Edits:
        return {stored.address: stored.as_addressed(value)}

    return Effective(stored.shape, stored.dtype, lambda: read_finite(stored), stored.address, assign=assign)


def _assigned(*parts: tuple[Effective, Tensor]) -> Edits:
    edits: dict[Hashable, Change] = {}
    for part, value in parts:
        assert part.assign is not None
        edits.update(part.assign(value.reshape(part.shape)))
    return edits


def read_finite(stored: Stored) -> Tensor:
    tensor = stored.read()
    if tensor.is_meta:
        raise ModelError(f"'{stored.name}' has a shape but no values. Save the model from a real device.")
    tensor = tensor.to_dense()
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor
    tensor = tensor.float() if tensor.element_size() == 1 else tensor
    if not all(map(math.isfinite, torch.aminmax(tensor))):
        raise ModelError(
            f"'{stored.name}' holds NaN or infinite values, so the model has no bound. "
            "Training may have diverged: use an earlier checkpoint."
        )
    return tensor


def _join(key: str, tensors: Mapping[str, Effective]) -> tuple[str, Effective, list[str]] | None:
    """The plain name, the weight and the keys of its parts, given the key of its main part."""
    match = _MAIN_PART.fullmatch(key)
    assert match is not None
    main = tensors[key]
    if match["leaf"]:
        name, stem = match["owner"] + match["leaf"], key.rpartition(".")[0] + "."
        parts = {part.removeprefix(stem): tensors[part] for part in tensors if part.startswith(stem)}
        return name, _parametrized(name, main, parts), [stem + part for part in parts]
    name = match["name"]
    u, v, mask = (tensors.get(f"{name}_{suffix}") for suffix in ("u", "v", "mask"))
    is_weight = bool(re.search("weight|bias", name.rpartition(".")[2]))
    if match["suffix"] == "g":
        joined = is_weight and v and _weight_norm(name, main, v)
        return (name, joined, [key, f"{name}_v"]) if joined else None
    if mask and not u:
        return name, _pruned(main, mask), [key, f"{name}_mask"]
    if not (u or is_weight):
        return None
    # Early versions of spectral_norm, and RealSN, store no v, but the weight that eval mode uses.
    if u and not v and name in tensors:
        return name, replace(tensors[name], is_normalized=True), [name, key, f"{name}_u"]
    joined = u and v and match["suffix"] == "orig" and _spectral_norm(name, main, u, v)
    return name, joined or _unknown(main), [key, f"{name}_u", f"{name}_v"]


def _unknown(main: Effective) -> Effective:
    return replace(main, read=None, lever=None, assign=None)


def _parametrized(name: str, main: Effective, parts: Mapping[str, Effective]) -> Effective:
    if parts.keys() == {"original0", "original1"}:
        return _weight_norm(name, main, parts["original1"]) or _unknown(parts["original1"])
    if parts.keys() == {"original", "0._u", "0._v"}:
        return _spectral_norm(name, main, parts["0._u"], parts["0._v"])
    return _unknown(parts.get("original1", main))


def _pruned(original: Effective, mask: Effective) -> Effective:
    if mask.shape != original.shape or not (original.read and mask.read):
        return _unknown(original)

    def assign(value: Tensor) -> Edits:
        return _assigned((original, value), (mask, (mask.double() != 0).logical_or(value.cpu() != 0)))

    return replace(original, read=lambda: original.double() * mask.double(), assign=assign)


def _weight_norm(name: str, g: Effective, v: Effective) -> Effective | None:
    """g v / |v|, with the norm over the axes where g has length 1."""
    lengths = g.shape or (1,) * len(v.shape)
    if len(lengths) != len(v.shape) or any(a not in (1, b) for a, b in zip(lengths, v.shape, strict=True)):
        return None
    if not (g.read and v.read):
        return _unknown(v)

    axes = [axis for axis, length in enumerate(lengths) if length == 1]

    def norms_of(tensor: Tensor) -> Tensor:
        return torch.linalg.vector_norm(tensor, dim=axes, keepdim=True) if axes else tensor.abs()

    def assign(value: Tensor) -> Edits:
        norms = norms_of(value)
        return _assigned((g, norms), (v, value.where(norms > 0, 1)))

    def read() -> Tensor:
        norms = norms_of(direction := v.double())
        if not (norms.min() > 1e-140 and norms.max() < math.inf):
            raise _undefined(name, "weight_norm")
        return direction / norms * g.double()

    return Effective(
        v.shape, v.dtype, read, g.lever, lambda: COMPUTED_ERROR, assign, g.is_normalized or v.is_normalized
    )


def _spectral_norm(name: str, original: Effective, u: Effective, v: Effective) -> Effective:
    """W / (u' W v), as eval mode leaves u and v as stored."""
    size = original.size
    axes = [axis for axis, length in enumerate(original.shape) if u.shape == (length,)]
    if not (axes and size and original.read and u.read and v.read) or v.shape != (size // u.shape[0],):
        return _unknown(original)

    def readings() -> list[int]:
        usual = [axis for axis in axes if axis < 2] or axes
        if not usual[1:]:
            return usual
        weight, left, right = original.double(), u.double(), v.double()
        # A matrix's default is axis 0. Vectors that do not show it leave both open, as for a kernel.
        is_open = weight.dim() == 2 and torch.cosine_similarity(left, weight @ right, 0).abs() < _ALIGNED
        return possible_axes(weight[..., None] if is_open else weight, left, right, usual)

    def reciprocals(weight: Tensor) -> list[float]:
        """1 / (u' W v) for each reading."""
        left, right, found = u.double(), v.double(), []
        for matrix in (unfolded(weight, axis) for axis in readings()):
            sigma = left @ matrix @ right
            roundoff = error_of(len(left) + len(right)) * (left.abs() @ matrix.abs() @ right.abs())
            if not roundoff < abs(sigma) * COMPUTED_ERROR / 2 < math.inf:
                raise _undefined(name, "spectral_norm")
            found.append(1 / sigma.item())
        return found

    def read() -> Tensor:
        """Midway between the readings, so that `error` reaches them all."""
        factors = reciprocals(weight := original.double())
        return weight * math.copysign(max(map(abs, factors)) + min(map(abs, factors)), factors[0]) / 2

    def error() -> float:
        sizes = list(map(abs, reciprocals(original.double()))) if axes[1:] else [1.0]
        spread = (max(sizes) - min(sizes)) / (max(sizes) + min(sizes))
        return spread + COMPUTED_ERROR * (1 + spread)

    return Effective(original.shape, original.dtype, read, None, error, is_normalized=True)


def _undefined(name: str, wrapper: str) -> ModelError:
    return ModelError(
        f"The {wrapper} of '{name}' divides by a norm that is 0 or out of range. "
        "Name the model's code with --arch, or use another checkpoint."
    )
