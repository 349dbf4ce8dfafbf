"""The options that every command shares, checked once."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lipcheck.errors import SettingError, UsageError
from lipcheck.formats.model import READING, Request
from lipcheck.gate.names import read_names
from lipcheck.graph import Box
from lipcheck.options.descriptions import describe, describe_range, describe_sample
from lipcheck.options.ranges import read_centre, read_range
from lipcheck.options.request import read_choice, read_examples, read_fixed, read_globs, read_shapes
from lipcheck.options.scales import read_scale
from lipcheck.proof.paths import NORMS, Norm
from lipcheck.search.effort import Effort


@dataclass(frozen=True, eq=False, kw_only=True)
class Settings:
    """How to load a model, which of its constants to bound, and how hard to try."""

    request: Request
    until: str | None
    input_names: tuple[str, ...] | None
    output_names: tuple[str, ...] | None
    input_range: Box | None
    around: Tensor | None
    within: float | None
    input_scale: Tensor | None
    output_scale: Tensor | None
    minus_identity: float | None
    any_size: bool
    norm: Norm
    tight: bool
    gap: float | None
    timeout: float | None
    gains: bool
    device: str
    seed: int

    @staticmethod
    def of(
        *,
        input_shape: Any = None,
        example_inputs: tuple[Any, ...] | None = None,
        arch: str | None = None,
        trust: bool = False,
        fix: Mapping[str, Any] | None = None,
        weights: str | None = None,
        table: str | Sequence[str] | None = None,
        side: str | None = None,
        padding: str | None = None,
        units: str | None = None,
        module: str | None = None,
        until: str | None = None,
        input_names: str | Sequence[str] | None = None,
        output_names: str | Sequence[str] | None = None,
        input_range: Any = None,
        around: Any = None,
        within: float | None = None,
        input_scale: Any = None,
        output_scale: Any = None,
        minus_identity: float | None = None,
        any_size: bool = False,
        norm: float | str = 2,
        tight: bool = False,
        gap: float | None = None,
        timeout: float | None = None,
        gains: bool = False,
        device: str | torch.device | None = None,
        seed: int = 0,
    ) -> Settings:
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise UsageError(f"The seed must be a whole number from 0 to 2^63 - 1, not {seed!r}.")
        names = read_names(input_names, "input")
        box = None if input_range is None else read_range(input_range, names)
        centre, radius = None if around is None else read_centre(around), positive(within, "within")
        near = Box.of(centre - radius, centre + radius) if centre is not None and radius else box
        request = Request(
            input_shapes=read_shapes(input_shape),
            example_inputs=read_examples(example_inputs),
            arch=arch,
            trust=trust,
            fix=read_fixed(fix),
            module=None if module is None else str(module),
            input_range=near,
            weights=None if weights is None else str(weights) or ".",
            table=read_globs(table),
            side=read_choice(side, "side", "Wx", "xW"),
            padding=read_choice(padding, "padding", "zeros", "circular", "reflect", "replicate"),
            units=read_choice(units, "units", "raw", "normalized"),
        )
        return Settings(
            request=request,
            until=until,
            input_names=names,
            output_names=read_names(output_names, "output"),
            input_range=box,
            around=centre,
            within=radius,
            input_scale=read_scale(input_scale, "input_scale"),
            output_scale=read_scale(output_scale, "output_scale"),
            minus_identity=_finite(minus_identity, "minus_identity") or None,
            any_size=bool(any_size),
            norm=_norm(norm),
            tight=bool(tight),
            gap=positive(gap, "gap"),
            timeout=positive(timeout, "timeout"),
            gains=bool(gains),
            device=_device(device),
            seed=seed,
        )

    def __post_init__(self) -> None:
        if (self.around is None) != (self.within is None):
            raise SettingError(
                "--around names the centre of a ball, and --within its radius. Give both.",
                "around" if self.within is None else "within",
            )
        if self.request.input_shapes and self.request.example_inputs is not None:
            raise UsageError("`example_inputs` tells the shapes, so leave out `input_shape`.")
        for name in ("around", "gap", "gains", "input_names", "output_names") if self.any_size else ():
            if name in self.given:
                raise SettingError(
                    f"--{name.replace('_', '-')} is about inputs of one size, so it cannot go with "
                    "--any-size. Leave one out.",
                    name,
                )

    @property
    def has_region(self) -> bool:
        return self.input_range is not None or self.around is not None

    @property
    def given(self) -> set[str]:
        """The options that are neither None nor switched off."""
        return {name for name, value in vars(self).items() if value is not None and value is not False}

    def effort(self, *, observe: bool = True, refine: bool = False, limit: float | None = None) -> Effort:
        return Effort(
            device=self.device,
            seed=self.seed,
            observe=observe,
            refine=refine,
            tight=self.tight,
            gap=self.gap,
            limit=limit,
            gains=self.gains,
        )

    def to_options(self, request: Request) -> dict[str, Any]:
        """For a report. `request` is the model's, as it may have been loaded earlier, with other options."""
        arrays = {"input_scale": self.input_scale, "output_scale": self.output_scale}
        plain = ("within", "minus_identity", "any_size", "tight", "gap", "timeout", "seed", "device")
        return {
            "norm": self.norm.name,
            "input_range": self.input_range and describe_range(self.input_range),
            "until": self.until,
            "input_names": self.input_names and list(self.input_names),
            "output_names": self.output_names and list(self.output_names),
            "arch": request.arch,
            **{name: getattr(request, name) for name in READING},
            "table": request.table and list(request.table),
            "module": request.module,
            "fix": {name: describe(value) for name, value in request.fix} or None,
            "around": None if self.around is None else describe_sample(self.around),
            **{name: None if array is None else describe(array) for name, array in arrays.items()},
            **{name: getattr(self, name) for name in plain},
        }


def positive(value: Any, name: str) -> float | None:
    if (number := _finite(value, name)) is not None and number <= 0:
        raise SettingError(f"--{name.replace('_', '-')} must be a positive number, not {value!r}.", name)
    return number


def _finite(value: Any, name: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise SettingError(f"--{name.replace('_', '-')} must be a finite number, not {value!r}.", name)
    return float(value)


def _norm(given: float | str) -> Norm:
    if norm := NORMS.get(str(given).lower().removeprefix("l").removesuffix(".0")):
        return norm
    raise UsageError(f"There is no norm {given!r}. Choose 2, inf or 1.")


def _device(given: str | torch.device | None) -> str:
    name = str(given or "cpu").lower()
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", name)
    if not match:
        raise UsageError(f"Proofs need float64, so the device must be cpu, cuda or cuda:N, not {name!r}.")
    if name != "cpu" and int(match[1] or 0) >= torch.cuda.device_count():
        raise UsageError(f"Torch sees no device {name!r} on this machine. Use --device cpu.")
    return name
