"""The file in which `check` saves the inputs that break its limits."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lipcheck.errors import UsageError
from lipcheck.files import File, staged
from lipcheck.ranks import rank
from lipcheck.requirements import Violation
from lipcheck.storage.footprint import WITNESS_OF_CHECK, kind_of


def save_violations(
    path: File | None, violations: Sequence[Violation], shape: Sequence[int], *, is_finished: bool
) -> tuple[str, ...]:
    """The first of each kind. Without any, an earlier run's file goes. Returns notices."""
    if path is None or rank() > 0:
        return ()
    path, arrays = Path(path).expanduser(), dict[str, np.ndarray]()
    for violation in reversed(violations):
        names = ["x"] if len(violation.inputs) == 1 else ["x1", "x2"]
        arrays.update(zip(names, np.array(violation.inputs).reshape(len(names), *shape), strict=True))
    if arrays:
        with staged(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            archive.comment = WITNESS_OF_CHECK
            for name, array in sorted(arrays.items()):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
        return ()
    if not path.is_file() or kind_of(path, "check") != "witness":
        return (f"No input was found that breaks a limit, so {path} was not written.",)
    if not is_finished:
        return (
            f"{path} is kept, and is an earlier run's. This one found no violation before it was stopped.",
        )
    try:
        path.resolve().unlink()
    except OSError as error:
        raise UsageError(f"Cannot remove {path}, an earlier run's witness: {error.strerror}.") from error
    return (f"No input was found that breaks a limit, so an earlier run's {path} was removed.",)
