"""The keyword options that the public functions share. `Settings.of` has their defaults, and checks them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypedDict, TypeVar, cast

import torch

from lipcheck import deadline, opened
from lipcheck.formats.model import Model
from lipcheck.options.data.sources import with_datasets
from lipcheck.options.settings import Settings, positive
from lipcheck.ranks import rank
from lipcheck.storage.footprint import Footprint, require_no_clash

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PREPROCESS = inspect.Parameter("preprocess", inspect.Parameter.KEYWORD_ONLY, default=None, annotation="Any")


class BasicOptions(TypedDict, total=False):
    """Which model, on which inputs, in which norm, and how hard to try."""

    input_shape: Any
    example_inputs: tuple[Any, ...] | None
    arch: str | None
    trust: bool
    fix: Mapping[str, Any] | None
    weights: str | None
    table: str | Sequence[str] | None
    side: str | None
    padding: str | None
    units: str | None
    until: str | None
    input_names: str | Sequence[str] | None
    output_names: str | Sequence[str] | None
    input_range: Any
    norm: float | str
    tight: bool
    device: str | torch.device | None
    seed: int


class Options(BasicOptions, total=False):
    """With everything else that changes the function or the region."""

    module: str | None
    around: Any
    within: float | None
    input_scale: Any
    output_scale: Any
    minus_identity: float | None
    any_size: bool


class SearchOptions(Options, total=False):
    """With the searches that bring the two ends of a bound together."""

    gap: float | None
    timeout: float | None
    gains: bool


def takes(options: type) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Spell out a function's `**options` in its signature, for `help`, and refuse any other keyword.

    Before anything is read, a clash of paths is refused, and a `timeout` starts the run's clock. A function
    with `data` also gets `preprocess`, and is handed a table or a folder of images as a `Dataset`.
    """
    shared = inspect.signature(Settings.of).parameters

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        own = inspect.signature(function)
        *named, _ = own.parameters.values()
        named += [_PREPROCESS] * ("data" in own.parameters)
        signature = own.replace(parameters=[*named, *(shared[name] for name in options.__annotations__)])

        @wraps(function)
        def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            model, *_ = signature.bind(*args, **kwargs).arguments.values()
            if rank() == 0:
                require_no_clash([_footprint(function.__name__, model, kwargs)])
            with deadline.within(positive(kwargs.get("timeout"), "timeout")), opened.one_run():
                arch = kwargs.get("arch") or (model.request.arch if isinstance(model, Model) else None)
                return function(*args, **with_datasets(kwargs, cast("str | None", arch), model))

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked

    return decorate


def _footprint(command: str, model: object, options: Mapping[str, Any]) -> Footprint:
    if isinstance(model, Model):
        return Footprint.of(command, model.source.path, {"arch": model.request.arch, **options})
    return Footprint.of(command, model, options)
