"""Makes a Model of a checkpoint: from its own module, from --arch, or from its weights alone."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from lipcheck.errors import ModelError
from lipcheck.files import sha256_of
from lipcheck.formats.checkpoint.arch import build
from lipcheck.formats.checkpoint.factories import as_training_script, import_folders, is_chain
from lipcheck.formats.checkpoint.folders import Folder
from lipcheck.formats.checkpoint.layers import weights_of
from lipcheck.formats.checkpoint.layouts import effective_tensors
from lipcheck.formats.checkpoint.loaders import configs_of
from lipcheck.formats.checkpoint.safetensors_file import SafetensorsFile
from lipcheck.formats.checkpoint.scaling import stored_in
from lipcheck.formats.checkpoint.shards import Shards, joint_hash
from lipcheck.formats.checkpoint.state_dicts import chosen, rival_of, state_dicts_in
from lipcheck.formats.checkpoint.store import Store
from lipcheck.formats.checkpoint.tied_heads import Config, rows_listed, with_tied_heads
from lipcheck.formats.checkpoint.torch_file import TorchFile
from lipcheck.formats.checkpoint.user_code import running_user_code
from lipcheck.formats.checkpoint.weights_only import eval_mode_only, from_weights, no_layers
from lipcheck.formats.detect import Format
from lipcheck.formats.implicit import VERSION_KEY
from lipcheck.formats.model import Model, Request
from lipcheck.report import Source


def read_checkpoint(path: Path, kind: Format, request: Request) -> Model:
    if kind in ("torchscript", "pt2"):
        from lipcheck.formats.checkpoint.programs import read_program

        return read_program(path, kind, request)
    with as_training_script(request.arch):
        store = _open(path, kind, trust=request.trust)
    model = _read_store(store, path, request, Source(path=str(path), sha256=store.sha256(), format=kind))
    if isinstance(store, Folder):
        return replace(model, notices=(*model.notices, *store.notices()), twins=store.twins)
    return model


def _read_store(store: Store, path: Path, request: Request, source: Source) -> Model:
    if any(VERSION_KEY in group for group in store.groups.values()):
        from lipcheck.formats.implicit.stored import read_stored

        return read_stored(store, request, source)
    if isinstance(store, TorchFile) and (place := _only_module(store, request)) is not None:
        folders = [path.parent, Path.cwd()] if request.trust else []
        model = _recorded(store.modules[place], request, source, folders)
        return replace(model, write=partial(store.write_module, place))
    if not store.groups:
        raise no_layers(path)
    if not request.arch or is_chain(request.arch):
        return _from_layers(store, path, request, source)
    return from_code(store, path, request, source)


def _from_layers(store: Store, path: Path, request: Request, source: Source) -> Model:
    ordered, configs = isinstance(store, TorchFile), _configs(store, path, request)
    weights = weights_of(store.groups, request, ordered=ordered, rows_listed=rows_listed(configs.values()))
    if isinstance(store, Folder) and any(layer.kind == "embedding" for layer in weights.layers.values()):
        # The configs then decide which layers there are.
        files = [path / part / "config.json" for part, config in configs.items() if config]
        hashes = [str(source.sha256), *(sha256_of(file) for file in files if file.is_file())]
        source = replace(source, sha256=joint_hash(hashes) if hashes[1:] else hashes[0])
    request = replace(request, home=request.home or path.absolute().parent)
    return with_tied_heads(from_weights(store, weights, request, source, ordered=ordered), configs, weights)


def _configs(store: Store, path: Path, request: Request) -> Mapping[str, Config]:
    if isinstance(store, Folder):
        return configs_of(path, store.parts)
    try:
        return configs_of(request.home or path.parent, [""])
    except (ModelError, OSError):  # What no loader can read is another program's config.
        return {}


def from_code(store: Store, path: Path, request: Request, source: Source) -> Model:
    built = build(str(request.arch), store.groups, path, request.weights)
    model = _recorded(built.module, request, source, import_folders(str(request.arch), path))
    return replace(
        model,
        assumptions=(
            *model.assumptions,
            *built.assumptions,
            *eval_mode_only(effective_tensors(built.state)),
        ),
        write=lambda changes, destination: store.write(built.edits(changes), destination),
    )


def _recorded(module: nn.Module, request: Request, source: Source, folders: list[Path]) -> Model:
    from lipcheck.formats.pytorch.record import record_module

    advice = "The file may be damaged, or from another version of torch: save its state dict, and use --arch."
    with running_user_code(f"Running the model of {source.path}", advice, *folders):
        model = record_module(module.eval(), request, source)
    return replace(model, stored=partial(stored_in, module))


def _open(path: Path, kind: Format, *, trust: bool) -> Store:
    if kind == "folder":
        return Folder(path, trust=trust)
    if kind == "shards":
        return Shards(path, trust=trust)
    return SafetensorsFile(path) if kind == "safetensors" else TorchFile(path, kind, trust=trust)


def _only_module(file: TorchFile, request: Request) -> str | None:
    """The place of the model, unless other models' weights lie beside it. A loss function does not count."""
    if request.arch:
        return None
    groups = chosen(file.groups, request.weights)
    if (place := (request.weights or "").strip(".")) in file.modules:
        return place
    models = [at for at, module in file.modules.items() if at in groups and list(module.parameters())]
    if len(models) != 1 or len(state_dicts_in(groups)) > 1:
        return None
    return None if rival_of(groups[models[0]], groups) else models[0]
