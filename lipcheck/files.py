"""Writes that either happen whole or leave everything as it was."""

import ctypes
import errno
import filecmp
import hashlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from lipcheck import interrupts, opened
from lipcheck.errors import UsageError

File = str | os.PathLike[str]

_DEVICE_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staged(destination: Path, *, in_place: bool = False) -> Iterator[Path]:
    """Yield a path with the destination's name in a hidden folder beside it, and move it in on success.

    Other files written to that folder move first, and the named file last, so it is the commit point: a
    writer that must not disturb the files of the old version gives its own new names. The draft may be a
    folder, and if it is never made, nothing changes. A device or a pipe is written to, never replaced.
    """
    if opened.includes(destination) and not in_place:
        raise UsageError(
            f"The model's code opens {destination}, which would be overwritten. Choose another name."
        )
    try:
        with _drafting(destination) as draft:
            yield draft
            interrupts.raise_if_pending()
    except OSError as error:
        raise UsageError(
            f"Cannot write {destination}: {error.strerror or error}. Nothing was changed. "
            "Choose a file in a folder that exists, is writable and has room."
        ) from error


def write_text(destination: Path, text: str) -> None:
    with staged(destination) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def sha256_of(path: Path) -> str:
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def _drafting(destination: Path) -> AbstractContextManager[Path]:
    if destination.exists() and not destination.is_dir():
        # With output redirected, /dev/stdout is a link to a regular file that the shell holds open.
        if not destination.is_file() or destination.absolute().parent in _DEVICE_FOLDERS:
            return _poured_into(destination)
        if not os.access(destination, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
    return _moved_to(destination)


@contextmanager
def _poured_into(stream: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="lipcheck-") as folder:
        draft = Path(folder) / stream.name
        yield draft
        if draft.is_dir() or len(list(Path(folder).iterdir())) > 1:
            raise OSError(errno.EINVAL, "the output is several files, and this is a device or a pipe")
        with draft.open("rb") as source, stream.open("ab") as sink:
            shutil.copyfileobj(source, sink)


@contextmanager
def _moved_to(given: Path) -> Iterator[Path]:
    destination = Path(os.path.realpath(given))
    _clear_abandoned(destination.parent)
    prefix = f"{_drafts_of_host()}{os.getpid()}-"
    with tempfile.TemporaryDirectory(
        prefix=prefix, dir=destination.parent, ignore_cleanup_errors=True
    ) as name:
        folder = Path(name)
        draft = folder / destination.name
        yield draft
        companions = sorted(set(folder.iterdir()) - {draft})
        if companions and destination.parent != given.parent.resolve():
            raise OSError(errno.EXDEV, "it links into another folder, and needs its data files beside it")
        if draft.exists():
            _commit(draft, companions, destination)


def _commit(draft: Path, companions: list[Path], destination: Path) -> None:
    for file in _files_in(draft.parent):
        _flush(draft.parent / file)
    targets = [destination.with_name(companion.name) for companion in companions]
    added = [target for target in targets if not target.exists()]
    try:
        for companion, target in zip(companions, targets, strict=True):
            _replace(companion, target)
        _replace(draft, destination)
    except BaseException:
        # Ctrl-C can also land just after the commit, when the new version needs them.
        for target in filter(Path.exists, added) if draft.exists() else ():
            target.replace(draft.with_name(target.name))
        raise


def _drafts_of_host() -> str:
    return f".lipcheck-{hashlib.sha256(platform.node().encode()).hexdigest()[:8]}-"


def _clear_abandoned(parent: Path) -> None:
    """A killed process cannot remove its hidden folder, so the next write there does."""
    for folder in parent.glob(f"{_drafts_of_host()}*-*") if os.name == "posix" else ():
        try:
            os.kill(int(folder.name.split("-")[2]), 0)  # signal 0 only asks whether it is alive
        except ProcessLookupError:
            shutil.rmtree(folder, ignore_errors=True)
        except (PermissionError, ValueError, OverflowError):
            continue


def _files_in(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}


def _flush(file: Path) -> None:
    if not file.is_symlink():
        with file.open("rb") as handle:
            os.fsync(handle.fileno())


def _replace(draft: Path, destination: Path) -> None:
    if destination.exists() and destination.is_dir() == draft.is_dir():
        shutil.copymode(destination, draft)
    if draft.is_dir() and destination.is_dir() and any(destination.iterdir()):
        _replace_folder(draft, destination)
    else:
        draft.replace(destination)


def _replace_folder(draft: Path, destination: Path) -> None:
    """In a single step, and only by one that has a file for each of its own."""
    old, new = _files_in(destination), _files_in(draft)
    if lost := old - new:
        raise OSError(errno.ENOTEMPTY, f"it is a folder that holds other files, such as {min(lost)}")
    changed = [file for file in new if file not in old or not _same(draft / file, destination / file)]
    if len(changed) == 1:
        _replace(draft / changed[0], destination / changed[0])
    elif changed:
        _exchange(draft, destination)


def _same(draft: Path, old: Path) -> bool:
    if draft.is_symlink():
        return old.is_symlink() and draft.readlink() == old.readlink()
    return filecmp.cmp(draft, old, shallow=False)


def _exchange(draft: Path, destination: Path) -> None:
    """`os` has no such call, and a kill between two renames would leave no model under its name."""
    if sys.platform != "linux":
        raise OSError(errno.ENOTSUP, "only Linux can swap two folders in one step, so name a new folder")
    here = Path.cwd()
    rename = ctypes.CDLL(None, use_errno=True).renameat2
    if rename(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(destination), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), "this file system cannot swap two folders, so name a new folder")
    os.chdir(here)  # it may have been inside the old folder, which is about to be deleted
