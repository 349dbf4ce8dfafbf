"""Names for the files that printed commands write, so that following them loses no file."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lipcheck.config import ModelJob, entries_of
from lipcheck.errors import LipcheckError
from lipcheck.storage.footprint import is_same_path, unused


@dataclass
class NewNames:
    """One for all the jobs of a run, so that no name is given out twice."""

    given: list[Path] = field(default_factory=list)

    def like(self, path: Path, job: ModelJob) -> Path:
        named = [value for entry in _entries(job) for value in entry.values() if isinstance(value, Path)]
        self.given.append(unused(path, [*self.given, *named]))
        return self.given[-1]

    def beside(self, path: Path, model: Path, job: ModelJob) -> Path:
        """A baseline or a certificate for `model`, where `path` is another model's."""
        return self.like(path.with_name(f"{path.stem}.{model.resolve().stem}{path.suffix}"), job)


def is_another_model_s(job: ModelJob, option: str, made_from: str | None = None) -> bool:
    """A config tells whose the option's file is. Failing that, it is of the model that it was made from."""
    path = job.options[option]
    claims = (entry for entry in _entries(job) if option in entry and is_same_path(entry[option], path))
    owners = [entry["model"] for entry in claims if "model" in entry]
    owners = owners or [made_from] * bool(made_from and os.path.lexists(made_from))
    return any(not is_same_path(owner, job.model) for owner in owners)


def _entries(job: ModelJob) -> Iterator[Mapping[str, Any]]:
    """Those of the nearest config too, which a printed command may have switched off."""
    for config in {job.config, None}:
        with suppress(LipcheckError):
            yield from entries_of(config)
