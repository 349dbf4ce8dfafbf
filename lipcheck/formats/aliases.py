"""The other names of a layer, so that a glob passes over nothing that it matches."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from lipcheck.formats.model import Model
from lipcheck.ops.inner import every_layer
from lipcheck.report import prefixes

_MADE_UP = re.compile(r"^(onnx::|/|(_v_|val_)?\d+$)|Fusion_")
_LAST_OF_A_KEY = re.compile(r"(^|\.)(parametrizations\..*|[^.]*)$")


def is_key(name: str) -> bool:
    """Whether a tensor has the name that its author gave it, and not an exporter's or an optimiser's."""
    return bool(name) and not _MADE_UP.search(name)


def owner_of(key: str) -> str:
    return _LAST_OF_A_KEY.sub("", key)


def with_ties(names: Iterable[str], ties: Mapping[str, tuple[str, ...]]) -> set[str]:
    pairs = ((name, prefix) for name in names for prefix in prefixes(name))
    return {other + name[len(prefix) :] for name, prefix in pairs for other in ties.get(prefix, [prefix])}


def aliases_of(model: Model) -> dict[str, tuple[str, ...]]:
    """For the name of each row of a report."""
    found: dict[str, set[str]] = defaultdict(set)
    rows = [(node.name, node.keys) for node in model.graph.nodes] if model.graph else []
    layers = every_layer(model.graph) if model.graph else model.layers
    for name, known in rows + [(each.name, (*each.keys, *each.sources[:1])) for each in layers]:
        keys = with_ties(filter(is_key, known), model.ties)
        found[name] |= keys | set(map(owner_of, keys)) | with_ties([name], model.ties)
    return {name: tuple(sorted(known - {name, ""})) for name, known in found.items()}
