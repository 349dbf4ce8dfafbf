"""Which models a command line is about, and with which options."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lipcheck.config.values import is_built_in
from lipcheck.errors import TrustError, UsageError

if TYPE_CHECKING:
    from lipcheck.config.document import Key
    from lipcheck.config.read import Config

FILE_NAME = "lipcheck.yaml"

REQUIREMENTS = ("slope_range", "increasing", "decreasing", "output_range", "property")
"""Each holds several limits, to which a flag adds."""
NAMES = ("input_names", "output_names")

_LIMITS = {"max_bound", "max_layer", "max_module", "baseline", "max_growth", "tolerance", *REQUIREMENTS}
_MEANING = {"input_scale", "output_scale", "minus_identity", "any_size"}
_GENERAL = (
    _LIMITS
    | _MEANING
    | {"norm", "tight", "gap", "timeout", "device", "seed", "target", "radius", "max_slope"}
)
"""What applies to a model that the config was not written for.

Leaving out a limit, or what a limit means, could pass a gate.
"""
_NOTED_IF_UNUSED = _MEANING | {"module", "around", "within"}


@dataclass(frozen=True)
class ModelJob:
    """One model and its options, under the names that the Python functions take."""

    model: Path
    options: Mapping[str, Any]
    format: str = "text"
    config: Path | None = None
    places: Mapping[Key, str] = field(default_factory=dict)
    """The file and line of each option that came from the config."""
    notices: tuple[str, ...] = ()

    def place_of(self, key: Key) -> str | None:
        return self.places.get(key) or self.places.get(key[:1])


def plain_job(model: Path | None, flags: Mapping[str, Any]) -> ModelJob:
    """The job of a command line that no config adds to."""
    if model is None:
        raise UsageError("No model was given. Name a model file.")
    return ModelJob(model, _given(flags))


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def plan_jobs(model: Path | None, config_file: Path | None, flags: Mapping[str, Any]) -> list[ModelJob]:
    """`flags` has every option of the command, with None for those that the command line leaves open."""
    given = _given(flags)
    path = config_file or _nearest_config()
    if path is None:
        if model is None:
            raise UsageError(
                f"No model was given, and there is no {FILE_NAME} in this folder or above it. "
                "Name a model file, or write a config with `lipcheck init MODEL`."
            )
        return [ModelJob(model, given)]

    from lipcheck.config.read import read_config

    config = read_config(path)
    open_names = flags.keys() - (given.keys() - REQUIREMENTS)
    jobs = [_keep(_noting_unused(job, flags.keys()), open_names) for job in _select(config, model)]
    if model and not config_file:
        jobs = [_as_found_nearby(job, config) for job in jobs]
    for job in jobs:
        _refuse_untrusted_code(job, trust=given.get("trust", False))
    return [_with_flags(job, given) for job in jobs]


def joined_requirements(first: Any, second: Any) -> Any:
    """Two mappings, of which the second wins for one key, or two lists."""
    return first | second if isinstance(first, dict) else [*dict.fromkeys(first + second)]


def _with_flags(job: ModelJob, given: Mapping[str, Any]) -> ModelJob:
    """A flag about one entry replaces that entry's line alone, so the gate keeps its other requirements."""
    options, places = {**job.options, **given}, dict(job.places)
    for name in given.keys() & job.options.keys():
        filed, flagged = job.options[name], given[name]
        options[name] = joined_requirements(filed, flagged)
        for key in [(name,), *((name, entry) for entry in flagged)]:
            places.pop(key, None)
    return replace(job, options=options, places=places)


def entries_of(config_file: Path | None) -> list[Mapping[str, Any]]:
    """All the keys of each model in this config or the nearest, and those at its top."""
    if (path := config_file or _nearest_config()) is None:
        return []
    from lipcheck.config.read import read_config

    config = read_config(path)
    return [entry.options for entry in (*config.entries, config.shared)]


def _nearest_config() -> Path | None:
    for height in range(len(Path.cwd().parents) + 1):
        for name in (FILE_NAME, "lipcheck.yml"):
            if (path := Path(*[".."] * height, name)).is_file():
                return path
    return None


def _select(config: Config, model: Path | None) -> list[ModelJob]:
    if model is None and not config.entries:
        raise UsageError(f"{config.path} names no model. Add a line `model: FILE`, or name a model file.")
    entries = config.entries if model is None else config.entries_for(model) or [config.shared]
    return [
        ModelJob(model or entry.options["model"], entry.options, config.format, config.path, entry.places)
        for entry in entries
    ]


def _noting_unused(job: ModelJob, known: Collection[str]) -> ModelJob:
    """Each command takes the keys that it knows. It says so where the others would change its figures."""
    noted = _NOTED_IF_UNUSED | _LIMITS if "max_bound" in known else _NOTED_IF_UNUSED
    unused = [name for name, value in job.options.items() if value and name in noted and name not in known]
    notice = f"This command does not use {', '.join(unused)} from {job.config}."
    return replace(job, notices=(notice,)) if unused else job


def _keep(job: ModelJob, names: set[str]) -> ModelJob:
    return replace(
        job,
        options={name: value for name, value in job.options.items() if name in names},
        places={key: place for key, place in job.places.items() if key[0] in names},
    )


def _as_found_nearby(job: ModelJob, config: Config) -> ModelJob:
    """A config that nobody asked for says so, and keeps another model's shape, range or code to itself."""
    foreign = config.entries and not config.entries_for(job.model)
    names = NAMES if job.options.keys() & REQUIREMENTS else ()
    kept = _keep(job, _GENERAL.union(names)) if foreign else job
    notices = [f"Taking {', '.join(kept.options)} from {config.path}."] if kept.options else []
    if left := [name for name in job.options if name not in kept.options]:
        notices.append(
            f"Leaving out {', '.join(left)}, as {config.path} is about another model. "
            f"Add --config {config.path} to apply all of it."
        )
    return replace(kept, notices=(*job.notices, *notices))


def _refuse_untrusted_code(job: ModelJob, *, trust: bool) -> None:
    arch = job.options.get("arch", "chain")
    if not (trust or is_built_in(arch)):
        raise TrustError(
            f"{job.place_of(('arch',))}: arch `{arch}` runs code that the config names. "
            "Add --trust if you trust this config and that code."
        )
