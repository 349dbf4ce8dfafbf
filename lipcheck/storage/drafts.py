"""How a rewritten model is stored and read back, before it gets its name."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from lipcheck.errors import RewriteError
from lipcheck.files import staged
from lipcheck.formats import load_model
from lipcheck.formats.checkpoint.scaling import scaled_module
from lipcheck.formats.checkpoint.store import some
from lipcheck.formats.model import Change, Model
from lipcheck.report import Report
from lipcheck.storage.destinations import require_older_version


@dataclass(frozen=True)
class Storage:
    """Without a `draft` to write, it makes copies of the model's module."""

    model: Model
    draft: Path | None
    in_place: bool

    def store(self, changes: Mapping[str, Change]) -> Model:
        """The original with these changes, as it reads back. It replaces the last one stored."""
        if self.draft is None:
            return load_model(scaled_module(self.model.to_module(), changes), self.model.request)
        for earlier in self.draft.parent.iterdir():
            (shutil.rmtree if earlier.is_dir() else os.unlink)(earlier)
        if self.in_place and not changes:
            return self.model
        if self.model.write is None:
            raise RewriteError(
                f"A model in the format {self.model.source.format} cannot be written. Export it to ONNX."
            )
        self.model.write(changes, self.draft)
        return load_model(self.draft, self.model.request)

    def notices(self) -> Iterator[str]:
        """On the files of the last one stored."""
        files = self.draft.parent.iterdir() if self.draft else ()
        if companions := sorted(file.name for file in files if file != self.draft):
            yield f"The new model keeps its weights in {some(companions)}: move them together."
        if twins := self.model.twins():
            yield f"The folder holds the same weights again in {some(twins)}, where they change alike."


@contextmanager
def drafted(destination: Path | None, dry_run: bool, *, in_place: bool = False) -> Iterator[Path | None]:
    """Every new model is written to this path and read back. On success it becomes the destination."""
    if destination is None:
        yield None
    elif dry_run:
        with tempfile.TemporaryDirectory(prefix="lipcheck-") as folder:
            yield Path(folder) / destination.resolve().name
    else:
        with staged(destination, in_place=in_place) as draft:
            yield draft


@contextmanager
def storage(model: Model, destination: Path | None, *, in_place: bool, dry_run: bool) -> Iterator[Storage]:
    """For new values of the model's own tensors. The last model stored is the one that is kept."""
    replaced = None if in_place or dry_run else destination
    require_older_version(model, replaced)
    with drafted(destination, dry_run, in_place=in_place) as draft:
        yield Storage(model, draft, in_place)
        require_older_version(model, replaced)  # The work can be long enough for an edit.


def as_saved(report: Report, destination: Path | None) -> Report:
    """The report on a draft, under the name that the draft got. None if it was not kept."""
    return replace(report, model=replace(report.model, path=str(destination) if destination else None))
