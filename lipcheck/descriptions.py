"""How the arrays among a run's options stand in reports and certificates, as JSON data.

Stored baselines are compared by these forms.
"""

import hashlib
import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from lipcheck.report import strict_json

MOST_LISTED_ENDS = 20


def concealed(sample: Any) -> Any:
    """The digest of a sample's description. Reports get committed, and a sample may be private."""
    if sample is None or isinstance(sample, Mapping):
        return sample
    return {"sha256": hashlib.sha256(json.dumps(strict_json(sample)).encode()).hexdigest()}


def digested_box(shape: tuple[int, ...], lo: bytes, hi: bytes) -> str:
    return hashlib.sha256(repr(shape).encode() + lo + hi).hexdigest()


def upgraded(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Stored options in today's forms. Earlier releases listed a small sample, and digested a small box.

    A digest cannot be undone, so it is matched against the box of the run at hand.
    """
    options = {**stored, "around": concealed(stored.get("around"))}
    digested, listed = stored.get("input_range"), strict_json(now.get("input_range"))
    if isinstance(digested, Mapping) and listed_entries(listed):
        lo, hi = (b"".join(struct.pack("d", entry) for entry in _flat(end)) for end in listed)
        shapes = [(1,) * axes + _shape(listed[0]) for axes in range(8)]
        if digested.get("sha256") in [digested_box(shape, lo, hi) for shape in shapes]:
            options["input_range"] = listed
    return options


def listed_entries(box: Any) -> list[tuple[float, float]]:
    """The two ends of each entry, where the description lists them."""
    try:
        lo, hi = box
        return list(zip(_flat(lo), _flat(hi), strict=True)) if isinstance(lo, list) else []
    except (TypeError, ValueError):
        return []


def _flat(nested: Any) -> Iterator[float]:
    if isinstance(nested, list):
        for part in nested:
            yield from _flat(part)
    else:
        yield float(nested)


def _shape(nested: Any) -> tuple[int, ...]:
    return (len(nested), *_shape(nested[0])) if isinstance(nested, list) and nested else ()
