"""A model from any supported file."""

from collections.abc import Mapping, Sequence
from typing import Any

from lipcheck.files import File
from lipcheck.formats.model import Model
from lipcheck.measurement.models import open_model
from lipcheck.options.settings import Settings


def load(
    path: File,
    *,
    input_shape: Any = None,
    arch: str | None = None,
    trust: bool = False,
    fix: Mapping[str, Any] | None = None,
    weights: str | None = None,
    table: str | Sequence[str] | None = None,
    side: str | None = None,
    padding: str | None = None,
    units: str | None = None,
) -> Model:
    """Read a model once, to pass to the other functions or to run through `.to_module()`.

    Args:
        path: A model file, an index of shards or a Hugging Face folder. Its content tells its format.
        weights: The key or the prefix of the state dict to read, where the file holds several.
        table: Globs for the stored matrices that are only looked up or added, and so are no layers.
        side: `Wx` or `xW`: how dense layers apply their stored matrices, where the shapes do not tell.
        padding: How stored kernels pad: `zeros`, `circular`, `reflect` or `replicate`. Default: the worst.
        units: For an .nnet file, `raw`, or `normalized` for the layers behind its header.

    The other options are those of `estimate`. Every function that reads a model takes these too.

    Raises:
        LipcheckError: The file cannot be read, needs `trust`, or does not fit `arch`.
    """
    settings = Settings.of(
        input_shape=input_shape, arch=arch, trust=trust, fix=fix,
        weights=weights, table=table, side=side, padding=padding, units=units,
    )  # fmt: skip
    return open_model(path, settings)
