"""Writes a command line that runs with exactly the given options, whatever config lies nearby."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lipcheck.config import NAMES, ModelJob, plan_jobs
from lipcheck.errors import LipcheckError
from lipcheck.gate.limits import EVERY_LAYER

OPTIONS_OF: dict[str, tuple[str, ...]] = {}
"""The options that each command takes, apart from those for its report and its config."""


@dataclass(frozen=True)
class CommandLine:
    command: str
    model: Path
    options: Mapping[str, Any]

    def __str__(self) -> str:
        return _spell(self.command, self.model, self.options)


def in_force(command: str, job: ModelJob) -> dict[str, Any]:
    """What `command` would run with on this job's model, given the job's options and its config."""
    given = {name: job.options.get(name) for name in OPTIONS_OF[command]}
    with suppress(LipcheckError):  # A config found nearby gives less than one that was asked for.
        if (nearby := _planned(job.model, None, given)[0]).config == job.config:
            return _set(nearby.options)
    return _set(_planned(job.model, job.config, given)[0].options if job.config else given)


def _spell(command: str, model: Path, options: Mapping[str, Any]) -> str:
    """Every option is written out, as a config keeps a model's own from any other model."""
    wanted = _set({name: options.get(name) for name in OPTIONS_OF[command]})
    if not _runs_with(command, model, wanted):
        wanted["config"] = os.devnull
    words = ["lipcheck", command, f"./{model}" if str(model).startswith("-") else str(model)]
    return shlex.join([*words, *(word for name, value in wanted.items() for word in _flags(name, value))])


def _runs_with(command: str, model: Path, wanted: Mapping[str, Any]) -> bool:
    try:
        jobs = _planned(model, None, {name: wanted.get(name) for name in OPTIONS_OF[command]})
    except LipcheckError:
        return False
    return [_set(job.options) for job in jobs] == [wanted]


def _planned(model: Path, config: Path | None, flags: Mapping[str, Any]) -> list[ModelJob]:
    """Only `verify` takes a certificate from a config, and it is always given one here."""
    given = {name: value for name, value in flags.items() if value is not None or name != "certificate"}
    return plan_jobs(model, config, given)


def _set(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _flags(name: str, value: Any) -> Iterator[str]:
    flag = "-o" if name == "output" else f"--{name.replace('_', '-')}"
    if value is True:
        yield flag
    elif isinstance(value, Mapping):
        for key, part in value.items():
            is_plain = (name, key) == ("max_layer", EVERY_LAYER)
            yield from (flag, _text(part) if is_plain else f"{key}={_text(part)}")
    elif isinstance(value, list) and name not in NAMES and all(isinstance(part, str) for part in value):
        yield from (word for part in value for word in (flag, part))
    else:
        yield from (flag, _text(value))


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(f"[{_text(part)}]" if isinstance(part, list) else _text(part) for part in value)
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
