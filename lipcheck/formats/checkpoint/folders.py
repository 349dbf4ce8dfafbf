"""A Hugging Face folder, read as its own loader would read it."""

import os
import shutil
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from lipcheck.errors import LipcheckError, RewriteError
from lipcheck.formats.checkpoint.loaders import (
    LOADED,
    holds_weights,
    no_weights,
    parts_of,
    require_read,
    weights_in,
)
from lipcheck.formats.checkpoint.shards import Shards, is_within, joint_hash, open_file
from lipcheck.formats.checkpoint.store import Edits, StateDict, Store, is_matrix, some
from lipcheck.formats.checkpoint.twins import Matches, Original, carried_over, has_trace, traces_of
from lipcheck.formats.detect import detect
from lipcheck.formats.model import Change


@dataclass(frozen=True)
class _Twin:
    """A file that holds tensors of the model once more."""

    store: Store
    matches: list[tuple[str, Matches]]
    """Each with the part of the model that it is about."""


class Folder:
    """The weights that `from_pretrained` would load, and the files around them."""

    def __init__(self, path: Path, *, trust: bool) -> None:
        self.path = path
        parts = parts_of(path)
        self._files = {part: file for part in parts if (file := weights_in(path / part))}
        if not self._files:
            raise no_weights(path)
        require_read(path, parts, self._files)
        self.parts = list(self._files)
        self._stores = {part: _open(file, trust=trust) for part, file in self._files.items()}
        self.groups: dict[str, StateDict] = {
            f"{part}.{place}".strip("."): {
                key: replace(stored, address=(part, stored.address)) for key, stored in state.items()
            }
            for part, store in self._stores.items()
            for place, state in store.groups.items()
        }
        self._read = {
            file for part in self._files for file in _files_of(self._stores[part], self._files[part])
        }
        self._rewritten_twins: list[Path] = []
        self._has_trace = cache(has_trace)

    def sha256(self) -> str:
        hashes = [store.sha256() for store in self._stores.values()]
        return joint_hash(hashes) if hashes[1:] else hashes[0]

    def notices(self) -> tuple[str, ...]:
        read = self._names(list(self._files.values()))
        if others := self._names([file for file in self._others if holds_weights(file)]):
            return (f"Only {some(read)} is measured, as the loader would choose, and not {some(others)}.",)
        return (f"Measured: {some(read)}.",) * any(Path(name).name not in LOADED for name in read)

    def twins(self) -> list[str]:
        """The files with the same weights that the last `write` changed as well."""
        return self._names(self._rewritten_twins)

    def write(self, edits: Edits, destination: Path) -> None:
        """Every other file is copied, but for those that hold the changed weights too, which change alike."""
        if destination.resolve().is_relative_to(self.path.resolve()):
            raise RewriteError(f"The output would lie inside {self.path}. Choose a folder outside it.")
        by_part = {
            part: {at: edits[part, at] for at in _addresses(store) if (part, at) in edits}
            for part, store in self._stores.items()
        }
        twins = dict(self._edited_twins(by_part)) if edits else {}
        writes = {self._files[part]: (store, by_part[part]) for part, store in self._stores.items()} | twins
        written = {each for file, (store, _) in writes.items() for each in _tensor_files(store, file)}
        self._copy(self.path, destination, written)
        for file, (store, own) in writes.items():
            new = destination / file.relative_to(self.path)
            if isinstance(store, Shards):
                for name in store.shards:
                    store.write_shard(name, own, new.parent / name)
            else:
                store.write(own, new)
        self._rewritten_twins = list(twins)

    def _edited_twins(
        self, by_part: dict[str, dict[Hashable, Change]]
    ) -> Iterator[tuple[Path, tuple[Store, Edits]]]:
        twins, unread = self._survey
        changed = [
            each
            for part, store in self._stores.items()
            for state in store.groups.values()
            for each in state.values()
            if each.address in by_part[part] and is_matrix(each)
        ]
        traces = traces_of(changed) if unread else frozenset()
        stale = [file for file in unread if self._has_trace(file, traces)]
        for file, twin in twins.items():
            carried = [carried_over(matches, by_part[part]) for part, matches in twin.matches]
            if any(each is None for each in carried):
                stale.append(file)
            elif edits := {at: change for each in carried if each for at, change in each.items()}:
                yield file, (twin.store, edits)
        if stale:
            raise RewriteError(
                f"{self.path} holds the same weights again in {some(self._names(stale))}, in a form that "
                "cannot be changed with them. Move that out of the folder, and export it from the new model."
            )

    @cached_property
    def _survey(self) -> tuple[dict[Path, _Twin], list[Path]]:
        """The files that share tensors with the model, and those whose bytes may still hold some."""
        originals = {part: Original(store) for part, store in self._stores.items()}
        twins, settled = {}, set()
        # An index and its shards count as one file.
        for file in sorted(self._others, key=lambda file: not _is_index(file)):
            if file in settled or not is_within(self.path, file) or self._follows_its_target(file):
                continue
            with suppress(LipcheckError):
                store = _open(file, trust=False)
                if not self._read.isdisjoint(_files_of(store, file)):
                    continue
                found = [
                    (part, original.matches_in(state))
                    for part, original in originals.items()
                    for state in store.groups.values()
                ]
                if matches := [(part, each) for part, each in found if each]:
                    twins[file] = _Twin(store, matches)
                if matches or any(each is None for _, each in found):
                    settled.update(_files_of(store, file))
        return twins, [
            file for file in self._others if not (file in settled or self._follows_its_target(file))
        ]

    def _names(self, files: list[Path]) -> list[str]:
        return [file.relative_to(self.path).as_posix() for file in files]

    @cached_property
    def _others(self) -> list[Path]:
        """Hidden folders, such as .git, hold history, and no loader looks there."""
        return sorted(
            file
            for file in set(self.path.rglob("*")) - self._read
            if file.is_file()
            and not any(part.startswith(".") for part in file.relative_to(self.path).parent.parts)
        )

    def _follows_its_target(self, file: Path) -> bool:
        """Whether it is a relative link within the folder, which in a copy leads to the copy's own file."""
        if not file.is_symlink() or file.readlink().is_absolute():
            return False
        return not os.path.normpath(file.parent.relative_to(self.path) / file.readlink()).startswith("..")

    def _copy(self, source: Path, destination: Path, leaving: set[Path]) -> None:
        """A hub cache's links become files. Any other link stays one, to the same content."""
        if source.is_dir() and (source == self.path or not source.is_symlink()):
            destination.mkdir()
            for child in set(source.iterdir()) - leaving:
                self._copy(child, destination / child.name, leaving)
        elif source.is_symlink() and any(source in path.parents for path in self._read):
            raise RewriteError(f"The weights lie behind the link {source}. Copy them into the folder first.")
        elif self._follows_its_target(source):
            destination.symlink_to(source.readlink())
        elif source.is_symlink() and not (source.is_file() and is_within(self.path, source)):
            destination.symlink_to(os.path.realpath(source))  # The copy may lie at another depth.
        else:
            shutil.copy(source, destination)


def _addresses(store: Store) -> Iterator[Hashable]:
    return (stored.address for state in store.groups.values() for stored in state.values())


def _is_index(file: Path) -> bool:
    with suppress(LipcheckError):
        return detect(file) == "shards"
    return False


def _open(file: Path, *, trust: bool) -> Store:
    return Shards(file, trust=trust) if detect(file) == "shards" else open_file(file, trust=trust)


def _files_of(store: Store, file: Path) -> list[Path]:
    return [file, *(file.parent / name for name in (store.shards if isinstance(store, Shards) else ()))]


def _tensor_files(store: Store, file: Path) -> list[Path]:
    return [each for each in _files_of(store, file) if each != file or not isinstance(store, Shards)]
