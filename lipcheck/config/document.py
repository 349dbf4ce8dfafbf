"""A YAML file as plain data, with the line of every key.

Every scalar stays a string for the schema to convert. YAML's own guesses would read `1e3` as text, `010`
as eight and a layer named `no` as false.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lipcheck.errors import UsageError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 100_000
"""Counted with aliases expanded."""

Key = tuple[str | int, ...]

_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map", "int", "float", "bool")}
_PASTED_SPACES = re.compile(rb"(?:^|[:-])(?: |\xc2\xa0)+", re.MULTILINE)
_HINTS = {
    "alias": "A glob that starts with * needs quotes.",
    "'\\t'": "Use spaces instead of tabs.",
    "'`'": "Remove the Markdown code fence.",
    "mapping values": "Look for a key without a space after its colon, or indented too far, here or above.",
}
_NULLS = ("null", "Null", "NULL", "~")


@dataclass
class YamlFile:
    path: Path
    data: Any = None
    lines: dict[Key, int] = field(default_factory=dict)
    values: int = 0

    def place(self, key: Key) -> str:
        """The file and line of a key, or of the nearest key around it."""
        while key and key not in self.lines:
            key = key[:-1]
        return f"{self.path}:{self.lines.get(key, 1)}"

    def error(self, key: Key, message: str) -> UsageError:
        return UsageError(f"{self.place(key)}: {message}")

    def convert(self, node: yaml.Node, key: Key) -> Any:
        self.lines.setdefault(key, node.start_mark.line + 1)
        self.values += 1
        if len(key) > MAX_DEPTH:
            raise self.error(key, f"The settings nest more than {MAX_DEPTH} levels deep.")
        if self.values > MAX_VALUES:
            raise self.error((), f"The config holds more than {MAX_VALUES:,} values, counting aliases.")
        if node.tag not in _PLAIN_TAGS:
            raise self.error(key, f"The tag {node.tag} has no meaning here. Write a plain value.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, (*key, index)) for index, item in enumerate(node.value)]
        return None if node.value in _NULLS and not getattr(node, "style", None) else node.value

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        seen: dict[str, int] = {}
        for name_node, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            if not isinstance(name_node, yaml.ScalarNode):
                raise self.error(key, "A key must be a plain name. Put it in quotes.")
            name = name_node.value.replace("-", "_") if _holds_settings(key) else name_node.value
            line = self.lines[(*key, name)] = name_node.start_mark.line + 1
            if name in seen:
                raise self.error(
                    (*key, name), f"Duplicate key `{name}`, also on line {seen[name]}. Keep one."
                )
            seen[name] = line
            if name == "<<":
                merged = self._merge(value, key)
            else:
                own[name] = self.convert(value, (*key, name))
        return merged | own

    def _merge(self, node: yaml.Node, key: Key) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(source, yaml.MappingNode):
                raise self.error((*key, "<<"), "`<<` takes an alias of a mapping, or a list of those.")
            merged = self.convert(source, key) | merged
        return merged


def _holds_settings(key: Key) -> bool:
    """Other mappings are keyed by the user's own names, in which - and _ differ."""
    return not key or (len(key) == 2 and key[0] == "models")


def parse(path: Path) -> YamlFile:
    parsed = YamlFile(path)
    try:
        root = yaml.compose(_read(path), Loader=yaml.BaseLoader)
        parsed.data = parsed.convert(root, ()) if root else {}
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not a YAML text file. Save the config as UTF-8.") from error
    except RecursionError as error:
        raise UsageError(f"{path}: The settings nest more than {MAX_DEPTH} levels deep.") from error
    return parsed


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a config.")
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    return _PASTED_SPACES.sub(lambda run: run[0].replace(b"\xc2\xa0", b" "), content)


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> UsageError:
    problem = ", ".join(filter(None, [error.context, error.problem]))
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    advice = "".join(f" {hint}" for symptom, hint in _HINTS.items() if symptom in problem)
    return UsageError(f"{path}:{line}: Not valid YAML: {problem}.{advice}")
