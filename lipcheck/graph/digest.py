"""A digest of everything that a graph computes with."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from numbers import Number

import torch
from torch import Tensor

from lipcheck.graph.op import Op


def digest_of(structure: object) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(structure, set()):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(part: object, seen: set[int]) -> Iterator[bytes]:
    if isinstance(part, Tensor):
        entries = part.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
        yield f"{part.dtype}{tuple(part.shape)}".encode() + entries.view(torch.uint8).numpy().tobytes()
    elif isinstance(part, str | Number | None):
        yield repr(part).encode()
    elif isinstance(part, Mapping | tuple | list):
        for each in part.values() if isinstance(part, Mapping) else part:
            yield from _pieces(each, seen)
    elif (is_dataclass(part) or isinstance(part, Op)) and id(part) not in seen:
        seen.add(id(part))
        yield type(part).__name__.encode()
        yield from _pieces(vars(part), seen)
