"""A model from any supported file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from lipcheck.api.settings import Settings
from lipcheck.formats import load_model
from lipcheck.formats.implicit import VERSION_KEY
from lipcheck.formats.model import Model
from lipcheck.graph.digest import digest_of
from lipcheck.progress import track
from lipcheck.ranks import rank_count, require_alike

ModelLike = str | os.PathLike[str] | nn.Module | Model


def load(
    path: str | os.PathLike[str],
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


def open_model(module_or_path: ModelLike, settings: Settings) -> Model:
    model = load_model(module_or_path, settings.request)
    if rank_count() > 1:  # The same files are not enough where a model's code imports others.
        require_alike({"model that they have built": digest_of(model.graph)})
    return model


def open_parts(model: Model, names: Sequence[str]) -> Iterator[tuple[str, Model]]:
    """Each of these submodules alone, read for all inputs. A module's code gives them all in one go."""
    whole = replace(model, request=replace(model.request, input_range=None))
    recorded: Mapping[str, Model] = {}
    if names and model.source.format != "onnx" and not hasattr(model.to_module(), VERSION_KEY):
        from lipcheck.formats.pytorch import record_parts

        recorded = record_parts(whole, names)
    for name in track("Bounding submodules", names):
        source = model.source.path or model.to_module()
        yield name, recorded.get(name) or load_model(source, replace(whole.request, module=name))
