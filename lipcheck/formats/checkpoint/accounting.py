"""Explains every tensor that is not a layer's weight, or finds the layer that it leaves without a bound."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import torch

from lipcheck.errors import ModelError
from lipcheck.formats.checkpoint.layouts import Effective
from lipcheck.formats.checkpoint.naming import bias_of, is_bias, leaf_of, long_axes, sibling, words_of
from lipcheck.formats.checkpoint.store import some

_POSITIONS = re.compile(r"(abs|rel)?pos(itions?|itional|emb\w*|enc\w*)?|pe|rope|rotary|alibi")
_MASK = re.compile(r"\w*masks?|tril|triu|causal|bias")
_INDICES = re.compile(r"ind(ex\w*|ices)|idxs?|ids|perm\w*|\w*masks?")
_TABLE = re.compile(
    r"emb(ed\w*|s)?|tokens?|cls|latents|queries|table|cached?|cos|sin|freqs?|grid|anchors?|std"
)
_ENCODING = re.compile(r"enc\w*|sinusoid\w*|buffer|p")
_MULTIPLIES = re.compile(
    r"weights?|kernels?|filters?|proj\w*|mix\w*|scales?|gain|gamma|linear|dense|fc|mlp|head|out(put)?|"
    r"classifier|transform"
)
_KERNEL = re.compile(r"kernels?|filters?")
ADAPTER = re.compile(r"(?i)(^|[._])(base_layer|lora|lokr|hada|ia3|b?oft|vera)([._]|$)")
_ADVICE = "Merge it into the weight, or name the model's code with --arch."


def is_additive(key: str, tensor: Effective) -> bool:
    """Whether it is named as a bias, or as a table of positions or learnt tokens."""
    *owners, leaf = map(words_of, key.split("."))
    if is_bias(key):
        return True
    if any(map(_MULTIPLIES.fullmatch, leaf)) or (axes := long_axes(tensor.shape)) < 1:
        return False
    if any(map(_POSITIONS.fullmatch, leaf)):
        return True
    # A module for positions may hold a matrix to apply as well, as for Fourier features.
    in_positions = owners and any(map(_POSITIONS.fullmatch, owners[-1]))
    if in_positions and (axes == 1 or any(map(_ENCODING.fullmatch, leaf))):
        return True
    return any(map(_TABLE.fullmatch, leaf)) and (axes > 1 or "std" not in leaf)


def is_named_as_mask(key: str) -> bool:
    words = words_of(leaf_of(key))
    return any(map(_MASK.fullmatch, words)) and not any(map(_MULTIPLIES.fullmatch, words))


def may_be_layer(key: str, tensors: Mapping[str, Effective]) -> bool:
    """Whether a tensor that is not named as a weight could be one, for all that the file tells.

    A name rules that out only with more to show: a type that no product takes, an axis of length 1 to
    broadcast over, or the entries of a mask.
    """
    tensor, words = tensors[key], words_of(leaf_of(key))
    is_kernel = len(tensor.shape) > 1 and any(map(_KERNEL.fullmatch, words))
    is_packed = tensor.dtype in (torch.int8, torch.uint8) and tensor.size > 1 and "." in key
    if not tensor.size or not (is_kernel or is_packed or long_axes(tensor.shape) > 1):
        return False
    is_mask = is_named_as_mask(key)
    if not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
        return not (is_mask or any(map(_INDICES.fullmatch, words)))
    if is_norm(key, tensors) or (1 in tensor.shape and (is_mask or is_additive(key, tensor))):
        return False
    return not (is_mask and _has_entries_of_a_mask(tensor))


def _has_entries_of_a_mask(tensor: Effective) -> bool:
    """Zeros and ones to multiply by, or zeros and one negative number to add."""
    if tensor.read is None or tensor.dtype.is_complex:
        return tensor.read is None
    try:
        entries = tensor.read()
    except ModelError:  # Only a mask may hold infinities.
        return True
    rest = entries[entries != 0].double()
    is_added = len(rest) and rest.max() == rest.min() < 0
    return bool((rest == 1).all() or (is_added and (entries.dim() > 2 or not entries.diagonal().any())))


def is_norm(key: str, tensors: Mapping[str, Effective]) -> bool:
    """The gain of a LayerNorm over several axes has a bias of its own shape. So may a square matrix."""
    bias, shape = tensors.get(sibling(key, "bias")), tensors[key].shape
    is_oblong = len(shape) > 2 or (long_axes(shape) > 1 and shape[0] != shape[1])
    return leaf_of(key) == "weight" and bias is not None and bias.shape == shape and is_oblong


def obstacles(layers: Collection[str], tensors: Mapping[str, Effective]) -> dict[str, str]:
    """Why each of these weights may not be the one that its layer uses, for those where that is so."""
    beside: dict[str, list[str]] = defaultdict(list)
    bare: dict[str, list[str]] = defaultdict(list)
    # A bias with several axes shows that the weight is no plain layer either, but a batch of them.
    biases = {key: bias_of(key, tensors) for key in layers}
    biases = {key: bias for key, bias in biases.items() if bias and long_axes(tensors[bias].shape) <= 1}
    explained = {*layers, *biases.values()}
    for key, tensor in tensors.items():
        if not _is_in_batch_norm(key, tensors):
            for weight in _weights_around(key):
                if weight in layers and key not in (weight, biases.get(weight)):
                    beside[weight].append(key)
        if key not in explained and not is_additive(key, tensor):
            bare[sibling(key, "")].append(key)
    found = {}
    for key in layers:
        if others := beside[key] if leaf_of(key) == "weight" else bare[sibling(key, "")]:
            found[key] = (
                f"the file does not tell what {some(others)}, stored beside its weight, does. {_ADVICE}"
            )
        elif ADAPTER.search(key):
            found[key] = f"it is one part of a layer with an adapter. {_ADVICE}"
    return found


def _is_in_batch_norm(key: str, tensors: Mapping[str, Effective]) -> bool:
    """Some convolutions own the BatchNorm that follows them."""
    has_statistics = all(sibling(key, leaf) in tensors for leaf in ("running_mean", "running_var"))
    weight = tensors.get(sibling(key, "weight"))
    return has_statistics and (weight is None or len(weight.shape) == 1)


def _weights_around(key: str) -> Iterator[str]:
    """The `weight` of each module that holds the tensor, and for `fc_scale`, that of `fc`."""
    yield "weight"
    for mark in re.finditer(r"\." if is_bias(key) else r"\.|_(?=[^.]*$)", key):
        yield f"{key[: mark.start()]}.weight"
