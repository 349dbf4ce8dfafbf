"""Every path that a run reads or writes. A clash between them is refused before any work."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, combinations, count
from pathlib import Path
from typing import Any

from lipcheck import interrupts
from lipcheck.config.values import is_built_in
from lipcheck.errors import UsageError

_EXTENSION = re.compile(r"(\.(onnx\.gz|\w+\.index\.json|pth?\.tar|[a-z]\w*))?$", re.IGNORECASE)
_LABELS = {"normalize": "normalized", "finetune": "finetuned", "implicit": "implicit"}
_REPORT = re.compile(rb'\A\{\s+"schema": \d|lipcheck (estimate|check|verify|certify|profile): ')
_LOST, _THIS_RUN = "and would be overwritten. Choose another name", "this run"
_WITNESSES = {"estimate": {"x1.npy", "x2.npy", "slope.npy"}, "certify": {"x.npy", "index.npy"}}
WITNESS_OF_CHECK = b"lipcheck check: witness"
"""The archive's comment. By its arrays alone, such a file could be a user's data."""
_RESULTS = {"report_file": "report", "baseline": "report", "certificate": "certificate", "witness": "witness"}
"""The kind of file that each of these options writes."""


def default_output(command: str, model: Path) -> Path:
    """NAME.label.EXT beside the model. `implicit` writes a .pt file, whatever the model's format was."""
    named, label = model.resolve() if model.name in ("", "..") else model, _LABELS[command]
    if command == "implicit":
        stem = named.name if named.is_dir() else Path(named.name.removesuffix(".gz")).stem
        return named.with_name(f"{stem}.{label}.pt")
    if named.is_dir():
        return named.with_name(f"{named.name}.{label}")
    return named.with_name(_EXTENSION.sub(rf".{label}\g<0>", named.name, count=1))


def unused(path: Path, taken: Sequence[Path]) -> Path:
    """This name or a numbered one, which is neither a file yet nor among `taken`."""
    numbered = (path.with_name(_EXTENSION.sub(rf"-{n}\g<0>", path.name, count=1)) for n in count(2))
    return next(
        each
        for each in chain([path], numbered)
        if not os.path.lexists(each) and not any(_covers(each, other) for other in taken)
    )


@dataclass(frozen=True)
class Footprint:
    """One command on one model, which is None for a live module. `options` has the Python names."""

    command: str
    model: Path | None
    options: Mapping[str, Any]

    @staticmethod
    def of(command: str, model: object, options: Mapping[str, Any]) -> Footprint:
        return Footprint(command, _as_path(model), options)

    @cached_property
    def _written_options(self) -> dict[str, Path]:
        names = ["output", "witness", "report_file"]
        names += ["certificate"] * (self.command != "verify")
        names += ["baseline"] * bool(self.options.get("update_baseline"))
        return {name: path for name in names if (path := _as_path(self.options.get(name)))}

    @property
    def in_place(self) -> bool:
        return self.command in _LABELS and bool(self.options.get("in_place"))

    @property
    def writes(self) -> dict[str, Path]:
        """By the option that each is for. The new model is `output`."""
        writes = dict(self._written_options)
        has_nothing_to_swap = self.command == "implicit" and not self.options.get("layer")
        if (
            self.command in _LABELS
            and self.model
            and not (self.options.get("dry_run") or has_nothing_to_swap)
        ):
            writes.setdefault(
                "output", self.model if self.in_place else default_output(self.command, self.model)
            )
        return writes

    @property
    def members(self) -> list[Path]:
        """The model's own files. Reports and proofs that an earlier run left in its folder are none."""
        return [file for file in self.held if file == self.model or kind_of(file) not in _RESULTS.values()]

    @cached_property
    def held(self) -> list[Path]:
        """The members, and those results too."""
        if self.model is None:
            return []
        with interrupts.deferred():
            from lipcheck.formats.members import members_of

        return members_of(self.model)

    @property
    def settings(self) -> dict[str, Any]:
        """The options that are no outputs, with each entry of a mapping on its own."""
        return {
            f"{name} {key}".strip(): part
            for name, value in self.options.items()
            if name not in self._written_options
            for key, part in _parts_of(name, value)
        }

    @cached_property
    def side_files(self) -> dict[str, Path]:
        """The other files that are read, by option. Whatever names a file counts, so none is forgotten."""
        named = {name: _as_path(value) for name, value in self.settings.items()}
        named["arch"] = next(self._code(), None)
        return {name: path for name, path in named.items() if path and os.path.isfile(path)}  # noqa: PTH113

    def _code(self) -> Iterator[Path]:
        arch = self.options.get("arch")
        if not isinstance(arch, str) or is_built_in(arch):
            return
        home = arch.rpartition(":")[0]
        package = home.replace(".", "/")
        names = [home] if home.lower().endswith(".py") else [f"{package}.py", f"{package}/__init__.py"]
        folders = [Path(), *([self.model.parent] if self.model else [])]
        paths = (folder / path for folder in folders for name in names if (path := _as_path(name)))
        yield from filter(os.path.isfile, paths)


def _parts_of(name: str, value: Any) -> Iterable[tuple[Any, Any]]:
    if name == "property" and isinstance(value, list | tuple | set):
        return zip(chain([""], count(2)), value, strict=False)
    return value.items() if isinstance(value, Mapping) else [("", value)]


def require_no_clash(runs: Sequence[Footprint], entries: Sequence[Footprint] = ()) -> None:
    """No output may land on an input of these runs, on a file of the config's `entries`, or on another."""
    outputs = [(run, name, path) for run in runs for name, path in run.writes.items()]
    for run, name, path in outputs:
        _require_a_place(path, may_be_folder=name == "output" and bool(run.model and run.model.is_dir()))
    # A device or a pipe loses nothing.
    outputs = [each for each in outputs if each[2].is_file() or each[2].is_dir() or not each[2].exists()]
    for run, name, path in outputs:
        if not path.exists():
            continue
        for reader in runs:
            if not (reader is run and name == "output" and run.in_place):
                _require_spared(reader, path, name, _THIS_RUN)
        for entry in entries:
            _require_spared(_less_what_is_renewed(entry, run, name), path, name, _owner(entry, run))
        _require_same_kind(path, name, run.command)
    for (run, _, first), (other, _, second) in combinations(outputs, 2):
        if _covers(first, second) or _covers(second, first):
            advice = "Give each a file of its own." if run is other else "Run one MODEL at a time, with -o."
            raise UsageError(f"Two outputs would both be written to {first}. {advice}")


def _require_a_place(path: Path, *, may_be_folder: bool) -> None:
    if path.is_dir() and not may_be_folder:
        raise UsageError(f"Cannot write {path}: it is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}: there is no folder {path.parent}. Create it first.")


def _owner(entry: Footprint, run: Footprint) -> str:
    return f"{entry.model or 'every model'} in {run.options['config']}"


def _less_what_is_renewed(entry: Footprint, run: Footprint, name: str) -> Footprint:
    """A model may be replaced in place, and get a new baseline or certificate of its own."""
    subject = run.writes.get("output", run.model) if name == "certificate" else run.model
    if entry.model and not (subject and is_same_path(entry.model, subject)):
        return entry
    model = None if name == "output" and run.in_place else entry.model
    return Footprint(entry.command, model, {**entry.options, name: None})


def _require_spared(reader: Footprint, path: Path, name: str, owner: str) -> None:
    is_own = owner == _THIS_RUN
    if reader.model and _covers(path, reader.model):
        may_replace = is_own and name == "output" and reader.command != "implicit"
        raise UsageError(
            f"{path} is the model {'itself' if is_own else owner}, {_LOST}"
            f"{', or replace it with --in-place' * may_replace}."
        )
    for option, file in reader.side_files.items():
        if _covers(path, file):
            renew = " A baseline is replaced with --update-baseline." * (
                option == "baseline" != name and is_own
            )
            raise UsageError(f"{path} holds the {option.replace('_', ' ')} of {owner}, {_LOST}.{renew}")
    if any(_covers(path, file) for file in reader.held) and kind_of(path) != _RESULTS.get(name, ""):
        raise UsageError(f"{path} belongs to the model {reader.model}, {_LOST}.")


def _require_same_kind(path: Path, name: str, command: str) -> None:
    """A result replaces one of its own kind, or plain text. Nothing replaces code, which may be imported."""
    if path.resolve().suffix.lower() == ".py":
        raise UsageError(f"{path} is Python code, so it is not replaced. Choose another name.")
    if name in _RESULTS and kind_of(path, command) not in ("text", _RESULTS[name]):
        raise UsageError(f"{path} holds something else than an earlier {_RESULTS[name]}, {_LOST}.")


def is_same_path(one: Path | str, other: Path | str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _covers(written: Path, other: Path) -> bool:
    """Whether it is the other, under any name, or a folder that holds it."""
    if written.exists() and other.exists() and written.samefile(other):
        return True
    return Path(os.path.realpath(other)).is_relative_to(os.path.realpath(written))


def _as_path(value: Any) -> Path | None:
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and "\0" not in value)
    return Path(os.path.expanduser(value)) if is_path else None  # noqa: PTH111 - never raises


def kind_of(file: Path, command: str | None = None) -> str | None:
    """One of the results, or text. With a command, only its own form of witness counts as one."""
    try:
        with file.open("rb") as handle:
            head = handle.read(512)
        if b"\0" not in head:
            return "report" if _REPORT.search(head) else "text"
        with zipfile.ZipFile(file) as archive:
            names, comment = set(archive.namelist()), archive.comment
    except (OSError, zipfile.BadZipFile):
        return None
    is_witness = any(names == arrays and command in (None, each) for each, arrays in _WITNESSES.items())
    is_witness |= comment == WITNESS_OF_CHECK and command in (None, "check")
    return "certificate" if "made_for.npy" in names else "witness" if is_witness else None
