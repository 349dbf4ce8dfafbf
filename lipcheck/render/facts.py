"""What was measured, and under which options."""

from collections.abc import Mapping, Sequence
from typing import Any

from lipcheck.report import Source

INPUT = "Input"
"""The fact that a terminal shows too, as a bound is for one shape and the model may not have told it."""
_LONGEST = 1100
"""Room for a box that is listed entry by entry."""


def title_of(command: str, source: Source) -> str:
    return f"lipcheck {command}: {source.path or 'module'}"


def facts_of(
    source: Source, input_shapes: Mapping[str, Sequence[int]], options: Mapping[str, Any]
) -> list[tuple[str, str]]:
    facts = [("Model", f"{source.path or 'module'} ({source.format})"), ("SHA-256", source.sha256 or "")]
    facts += [(INPUT, f"{name}: {'x'.join(map(str, shape))}") for name, shape in input_shapes.items()]
    facts += [(name.replace("_", " ").capitalize(), _spell(value)) for name, value in options.items()]
    return [(name, value) for name, value in facts if value]


def scope_of(options: Mapping[str, Any]) -> str:
    """The words that say which constant a figure is."""
    norm = {"inf": "l-infinity", "1": "l1"}.get(str(options.get("norm")), "l2")
    phrases = {
        "module": "of {} alone",
        "until": "up to {}",
        "minus_identity": "for f(x) - {:g} x",
        "input_range": "on the input range",
        "within": "within {:g} of the sample",
        "any_size": "at every size",
    }
    parts = [phrase.format(options[name]) for name, phrase in phrases.items() if options.get(name)]
    if options.get("input_scale") or options.get("output_scale"):
        parts.append("in the given units")
    if fixed := options.get("fix"):
        parts.append(f"with {' and '.join(fixed)} held")
    return ", ".join([f"{norm} norm", *parts])


def _spell(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "yes" if value else ""
    are_names = isinstance(value, list) and all(isinstance(part, str) for part in value)
    text = ", ".join(value) if are_names else str(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
