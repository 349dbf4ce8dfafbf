"""Which files of a folder the Hugging Face loaders take."""

import fnmatch
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lipcheck.errors import ModelError
from lipcheck.formats.checkpoint.safetensors_file import MOST_JSON_BYTES
from lipcheck.formats.checkpoint.shards import Shards, member
from lipcheck.formats.checkpoint.store import some
from lipcheck.formats.detect import damaged

LOADED = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json", "diffusion_pytorch_model.bin",
    "open_clip_model.safetensors", "open_clip_pytorch_model.bin",
)  # fmt: skip
"""In the order in which the loaders look. A variant has its name before the last extension."""
READABLE = re.compile(r".*\.(safetensors|bin|pt|pth|th|ckpt|index\.(\w+\.)?json)")
_EXPORTED = re.compile(r".*\.(onnx(\.data|_data)?|h5|keras|msgpack|ot|gguf|tflite|pb|mlmodel|npz|nemo)")
_TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state\w*)\.\w+")


def holds_weights(file: Path) -> bool:
    is_named = READABLE.fullmatch(file.name) or _EXPORTED.fullmatch(file.name)
    return bool(is_named and not file.is_dir() and not _TRAINING_STATE.fullmatch(file.name))


def parts_of(folder: Path) -> list[str]:
    """The subfolders that a diffusers pipeline or a sentence-transformers model loads, or else "" alone."""
    if pipeline := _json_in(folder, "model_index.json", dict):
        parts = [name for name, entry in pipeline.items() if isinstance(entry, list) and any(entry)]
    else:
        parts = [
            each.get("path") for each in _json_in(folder, "modules.json", list) if isinstance(each, dict)
        ]
    named = [part for part in parts if isinstance(part, str) and member(folder, part).is_dir()]
    return list(dict.fromkeys(named)) or [""]


def require_read(folder: Path, parts: Collection[str], read: Collection[str]) -> None:
    """A part that is a model must have weights that can be read. A tokenizer or a scheduler is none."""
    for part in sorted(set(parts) - {"", *read}):
        config = _json_in(folder / part, "config.json", dict)
        is_model = config.keys() & {"_class_name", "architectures", "in_features"}
        if is_model or any(map(holds_weights, (folder / part).rglob("*"))):
            raise ModelError(
                f"The loader of {folder} also loads '{part}', which holds no safetensors or PyTorch weights "
                "of its own. Download them, or check each part by its own path."
            )


def configs_of(folder: Path, parts: Collection[str]) -> dict[str, dict[str, Any]]:
    """The config.json of each part, empty where there is none."""
    # sentence-transformers pools the base model's states, so it has no head, whatever the config says.
    modules = [each for each in _json_in(folder, "modules.json", list) if isinstance(each, dict)]
    is_pooled = any(str(each.get("type")).endswith(".Pooling") for each in modules)
    configs = {part: _json_in(folder / part, "config.json", dict) for part in parts}
    return {part: _untied(config) if is_pooled else config for part, config in configs.items()}


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in config.items() if type(each) is int} | {"tie_word_embeddings": False}


def _json_in(folder: Path, name: str, kind: type) -> Any:
    """Empty where there is no such file."""
    if not (folder / name).is_file():
        return kind()
    try:
        with (folder / name).open("rb") as handle:
            content = json.loads(handle.read(MOST_JSON_BYTES) or "null")
    except (ValueError, RecursionError) as error:
        raise damaged(folder / name, error) from error
    return content if isinstance(content, kind) else kind()


def weights_in(folder: Path) -> Path | None:
    names = sorted(file.name for file in folder.iterdir() if holds_weights(file))
    if (folder / "adapter_config.json").exists():
        raise ModelError(
            f"{folder} has an adapter_config.json, so its loader adds an adapter to the stored weights. "
            "Merge the two, as with merge_and_unload() in peft, and save that model."
        )
    if isinstance(named := _json_in(folder, "config.json", dict).get("transformers_weights"), str):
        return member(folder, named)
    if plain := [name for name in LOADED if name in names]:
        return member(folder, plain[0])
    patterns = ["{}.*.{}".format(*name.rsplit(".", 1)) for name in LOADED]
    variants = [name for pattern in patterns for name in fnmatch.filter(names, pattern) if "-of-" not in name]
    if len({name.split(".")[-2] for name in variants}) == 1:
        return member(folder, variants[0])
    return _only_file(folder, names) if any(map(READABLE.fullmatch, names)) else None


def _only_file(folder: Path, names: list[str]) -> Path:
    """Where no name is one that a loader knows, there must be no choice to make."""
    indexes_first = sorted(names, key=lambda name: (not name.endswith(".json"), ".safetensors" not in name))
    file = member(folder, indexes_first[0])
    if not file.name.endswith((".json", ".safetensors")) or "-of-" in file.name:
        raise no_weights(folder)
    shards = Shards(file, trust=False).shards if file.suffix == ".json" else {}
    if others := set(names) - {file.name, *shards}:
        listed = some([file.name, *sorted(others)])
        raise ModelError(f"{folder} holds several files of weights ({listed}). Name the model's own.")
    return file


def no_weights(folder: Path) -> ModelError:
    return ModelError(
        f"{folder} is a folder with no model.safetensors, shard index or pytorch_model.bin. "
        "Name the model's file itself."
    )
