"""Validate a config, and say where it is wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from lipcheck.config.document import Key, YamlFile, parse
from lipcheck.config.jobs import REQUIREMENTS, joined_requirements
from lipcheck.config.schema import ModelSettings, TopLevel
from lipcheck.errors import UsageError

_FLAGS_ONLY = ("trust", "output", "o", "witness", "update_baseline", "debug", "config")
_EXAMPLES = {
    "input_shape": "[1, 3, 224, 224], or a mapping from each input's name to its shape",
    "input_range": "[0, 1], {speed: [0, 30]}, or the name of an .npz with lo and hi or of a .vnnlib file",
    "slope_range": '{brake/speed: [0, .inf], "*/offset": [-4, 4]}',
    "output_range": "{brake: [0, 1]}",
    "input_names": "[speed, distance]",
    "output_names": "[brake, steer]",
    "input_scale": "a number, [1, 0.01] with one for each entry, or the name of an .npz file",
    "output_scale": "a number, [1, 0.01] with one for each entry, or the name of an .npz file",
    "fix": "{rate: 16000, state: state.npy}",
    "max_module": '{"blocks.*.branch": 0.9}',
}


@dataclass(frozen=True)
class ModelEntry:
    options: Mapping[str, Any]
    places: Mapping[Key, str]


@dataclass(frozen=True)
class Config:
    path: Path
    format: str
    shared: ModelEntry
    """The settings at the top of the file."""
    entries: list[ModelEntry]
    """One for each model, with the shared settings filled in."""

    def entries_for(self, model: Path) -> list[ModelEntry]:
        return [entry for entry in self.entries if entry.options["model"].resolve() == model.resolve()]


def read_config(path: Path) -> Config:
    parsed = parse(path)
    top = _validate(parsed)
    shared = _entry(parsed, top, (), ModelEntry({}, {}))
    if top.model and top.models:
        raise parsed.error(("models",), "Use `model` for one model or `models` for several, not both.")
    entries = [shared] if top.model else []
    for index, settings in enumerate(top.models or ()):
        if settings.model is None:
            raise parsed.error(("models", index), "This entry of `models` needs a line `model: FILE`.")
        entries.append(_entry(parsed, settings, ("models", index), shared))
    _refuse_shared_baselines(entries)
    return Config(path, top.format or "text", shared, entries)


def _validate(parsed: YamlFile) -> TopLevel:
    if not isinstance(parsed.data, dict):
        raise parsed.error((), "A config is a list of `key: value` lines, such as `model: model.onnx`.")
    data = parsed.data
    if isinstance(models := data.get("models"), list):
        data = data | {"models": [{"model": item} if isinstance(item, str) else item for item in models]}
    try:
        return TopLevel.model_validate(data, context=parsed.path.parent)
    except ValidationError as error:
        first = error.errors()[0]
        raise parsed.error(first["loc"], _explain(first)) from error


def _explain(error: ErrorDetails) -> str:
    key = error["loc"]
    nested = key[0] == "models" and len(key) > 2
    name = str(key[2] if nested else key[0])
    if error["type"] == "extra_forbidden":
        return _explain_unknown(name)
    if error["input"] == "":
        return f"`{name}` has no value. Give it one, or remove the line."
    if name in _EXAMPLES:
        return f"`{name}` should look like {_EXAMPLES[name]}."
    if name == "models":
        return "`models` should be a list, in which each entry starts with `- model: FILE`."
    wanted = error["msg"].removeprefix("Input ").removeprefix("Value error, ").split(", unable")[0]
    return f"`{name}` is {error['input']!r:.60}, but {'it ' * wanted.startswith('should')}{wanted}."


def _explain_unknown(name: str) -> str:
    if name in _FLAGS_ONLY:
        flag = "-o" if name == "o" else f"--{name.replace('_', '-')}"
        return f"`{name}` cannot be set in a config. Give {flag} on the command line."
    if name in TopLevel.model_fields:
        return f"`{name}` holds for the whole run. Move it to the top level."
    if nearest := get_close_matches(name.lower(), TopLevel.model_fields, n=1):
        return f"Unknown key `{name}`. Did you mean `{nearest[0]}`?"
    return f"Unknown key `{name}`. The keys are {', '.join(TopLevel.model_fields)}."


def _entry(parsed: YamlFile, settings: ModelSettings, at: Key, shared: ModelEntry) -> ModelEntry:
    """An explicit null takes back a shared setting. Requirements add to the shared ones, as flags do."""
    own = {name: value for name, value in settings if name in settings.model_fields_set}
    places = {key: place for key, place in shared.places.items() if key[0] not in own}
    for name, value in own.items():
        for key in [(name,), *((name, glob) for glob in (value if isinstance(value, dict) else ()))]:
            places[key] = parsed.place((*at, *key))
    for name in REQUIREMENTS:
        if own.get(name) is not None and name in shared.options:
            own[name] = joined_requirements(shared.options[name], own[name])
    options = {name: value for name, value in {**shared.options, **own}.items() if value is not None}
    return ModelEntry(options, places)


def _refuse_shared_baselines(entries: list[ModelEntry]) -> None:
    taken = set()
    for entry in entries:
        if baseline := entry.options.get("baseline"):
            if baseline.resolve() in taken:
                raise UsageError(
                    f"{entry.places['baseline',]}: Several models have the baseline {baseline}. "
                    "Give each entry of `models` its own."
                )
            taken.add(baseline.resolve())
