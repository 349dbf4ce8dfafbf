"""How an image becomes a model's input: as its architecture declares, or as `--preprocess` says."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lipcheck.config.values import as_number
from lipcheck.errors import SettingError
from lipcheck.formats.checkpoint.factories import factory_for

if TYPE_CHECKING:
    from PIL.Image import Image

_EXAMPLE = "'resize=256 crop=224 mean=0.485,0.456,0.406 std=0.229,0.224,0.225'"
_FORMS = (
    f"Give timm:NAME, torchvision:NAME, or steps such as {_EXAMPLE}. 'mean=0 std=1' leaves pixels in [0, 1]."
)
_CHOICES = {
    "interpolation": ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"),
    "channels": ("rgb", "bgr", "grey"),
    "layout": ("chw", "hwc"),
}
_LONGEST_SIDE = 2**13


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """In this order. One number for `resize` is the shorter side, and `mean` is for pixels in [0, 1]."""

    channels: str | None = None
    resize: tuple[int, ...] = ()
    interpolation: str = "bilinear"
    crop: tuple[int, ...] = ()
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    layout: str = "chw"

    def __str__(self) -> str:
        """As `--preprocess` takes it."""
        steps = {name: value for name, value in vars(self).items() if value}
        for name in steps.keys() & {"resize", "crop", "mean", "std"}:
            steps[name] = ("," if name in ("mean", "std") else "x").join(
                f"{each:.9g}" for each in steps[name]
            )
        return " ".join(f"{name}={value}" for name, value in steps.items())

    def for_files(self, *, all_grey: bool) -> Preprocessing:
        is_grey = all_grey and len(self.mean) == len(self.std) == 1
        return replace(self, channels=self.channels or ("grey" if is_grey else "rgb"))

    def __call__(self, image: Image) -> Tensor:
        from torchvision.transforms import InterpolationMode, functional

        image = image.convert("L" if self.channels == "grey" else "RGB")
        if self.resize:
            image = functional.resize(image, list(self.resize), InterpolationMode(self.interpolation))
        if self.crop:
            image = functional.center_crop(image, list(self.crop))
        pixels = functional.to_tensor(image)
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (self.mean, self.std))
        pixels = ((pixels.flip(0) if self.channels == "bgr" else pixels) - mean) / std
        return pixels.movedim(0, -1) if self.layout == "hwc" else pixels


def preprocessing_for(given: Any, arch: str | None, module: object) -> Preprocessing | Callable[[Image], Any]:
    """A live timm model carries its own declaration."""
    if callable(given):
        return given
    if given is not None:
        return _of_library(str(given)) or _of_steps(str(given))
    if arch and (declared := _of_library(arch)):
        return declared
    if isinstance(config := getattr(module, "pretrained_cfg", None), Mapping):
        return _of_timm(config)
    raise SettingError(
        f"Images need the preprocessing that the model was trained with. Say it with --preprocess. {_FORMS}",
        "data",
    )


def _of_library(spec: str) -> Preprocessing | None:
    library, _, name = spec.partition(":")
    if library not in ("timm", "torchvision"):
        return None
    factory_for(spec, ())  # It explains a name that the library lacks.
    if library == "torchvision":
        return _of_torchvision(name)
    import timm

    try:
        config = timm.get_pretrained_cfg(name.removeprefix("timm/"))
    except RuntimeError as error:
        raise SettingError(f"timm declares nothing for {name!r} ({error}). {_FORMS}", "preprocess") from error
    return _of_timm(config.to_dict() if config else {})


def _of_timm(config: Mapping[str, Any]) -> Preprocessing:
    if not config.get("input_size") or config.get("crop_mode") == "border":
        raise SettingError(f"timm declares no plain resize and crop for this model. {_FORMS}", "preprocess")
    channels, *crop = config["input_size"]
    resize = tuple(math.floor(side / (config.get("crop_pct") or 0.875)) for side in crop)
    return Preprocessing(
        channels="grey" if channels == 1 else "rgb",
        resize=resize if config.get("crop_mode") == "squash" or crop[0] != crop[1] else resize[:1],
        interpolation=config["interpolation"],
        crop=tuple(crop),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )


def _of_torchvision(name: str) -> Preprocessing:
    from torchvision.models import get_model_weights

    weights = getattr(get_model_weights(name), "DEFAULT", None)
    steps = weights and weights.transforms()
    if not hasattr(steps, "mean"):
        raise SettingError(f"torchvision declares no normalisation for {name!r}. {_FORMS}", "preprocess")
    assert steps is not None
    return Preprocessing(
        channels="rgb",
        resize=tuple(steps.resize_size or ()),
        interpolation=steps.interpolation.value,
        crop=tuple(getattr(steps, "crop_size", ())),
        mean=tuple(steps.mean),
        std=tuple(steps.std),
    )


def _of_steps(text: str) -> Preprocessing:
    steps: dict[str, Any] = {}
    for step in re.split(r"[\s,;]+(?=[a-z]+\s*=)", text.strip().lower().replace("gray", "grey")):
        name, _, value = (part.strip("[]() ") for part in step.partition("="))
        try:
            if name in steps:
                raise ValueError
            steps[name] = _value(name, value)
        except ValueError as error:
            choices = f"{name} is one of {', '.join(_CHOICES[name])}." if name in _CHOICES else _FORMS
            raise SettingError(f"--preprocess cannot take {step!r:.60}. {choices}", "preprocess") from error
    if missing := [name for name in ("mean", "std") if name not in steps]:
        raise SettingError(f"--preprocess needs {' and '.join(missing)}. {_FORMS}", "preprocess")
    if steps.get("channels") == "grey" and len(steps["mean"] + steps["std"]) > 2:
        raise SettingError("A grey image has one mean and one std. Correct --preprocess.", "preprocess")
    return Preprocessing(**steps)


def _value(name: str, text: str) -> Any:
    if text in _CHOICES.get(name, ()):
        return text
    if name in ("resize", "crop"):
        sides = tuple(map(int, re.split("[x,\u00d7]", text)))
        if len(sides) <= 2 and all(0 < side <= _LONGEST_SIDE for side in sides):
            return sides
    if name in ("mean", "std"):
        numbers = tuple(map(as_number, text.split(",")))
        least = 0 if name == "std" else -math.inf
        if len(numbers) in (1, 3) and all(least < number < math.inf for number in numbers):
            return numbers
    raise ValueError(text)
