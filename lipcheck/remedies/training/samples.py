"""The samples that `finetune` trains on, and those that it is judged on."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lipcheck.errors import SettingError, UsageError
from lipcheck.graph import Graph
from lipcheck.options.arrays import as_numbers, read_npz, shapes_of
from lipcheck.options.samples import Samples, fitted, read_arrays, require_suited
from lipcheck.proof.paths import L2, LINF
from lipcheck.proof.problem import Problem

_HELD_OUT_SHARE, _MOST_HELD_OUT = 10, 2000
_DRAWN_ENTRIES, _DRAWN = 2**24, (64, 40_000)


def read_rows(data: Any, graph: Graph) -> Samples:
    if len(graph.inputs) == 1:
        require_suited(data, graph)
    x, y = _several(data, graph) if len(graph.inputs) > 1 else read_arrays(data, labels=False)
    if y is not None and (y.dim() == 0 or len(y) != len(x) or not y.isfinite().all()):
        raise UsageError(
            f"y needs finite numbers for each of the {len(x)} samples, and has the shape {tuple(y.shape)}."
        )
    x = x if len(graph.inputs) > 1 else fitted(x, graph)
    return Samples(x.reshape(len(x), -1), None if y is None else y.reshape(len(y), -1))


def _several(data: Any, graph: Graph) -> tuple[Tensor, Tensor | None]:
    """An array under each input's name, or rows x that hold the inputs end to end."""
    names = [value.name for value in graph.inputs]
    if isinstance(data, str | os.PathLike):
        data = read_npz(data, [], [*names, "x", "y"])
    elif not isinstance(data, Mapping):
        data = dict(zip("xy", read_arrays(data, labels=False), strict=True))
    sizes = {value.name: value.size for value in graph.inputs}
    if not all(name in data for name in names):
        sizes = {"x": sum(sizes.values())}
    parts = [read_arrays((data[name], None), labels=False)[0] for name in sizes if name in data]
    if not parts or [(len(p), p[0].numel()) for p in parts] != [(len(parts[0]), n) for n in sizes.values()]:
        raise UsageError(
            f"The model takes {shapes_of(graph.inputs)}. Store equally many samples under each of the names "
            f"{', '.join(names)}, or as x, with the inputs laid end to end in each row."
        )
    y = None if "y" in sizes or data.get("y") is None else as_numbers(data["y"], "The data's y")
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1), y


def drawn_rows(problem: Problem, random: torch.Generator) -> Samples:
    """Uniform in the problem's box. In a ball, at random directions and distances from its centre."""
    box, ball = problem.box, problem.region.ball
    if not box.is_finite:
        raise SettingError(
            "`finetune` needs inputs to train on. Give samples with --data FILE.npz, or a finite "
            "--input-range LO,HI to draw them from.",
            "data",
        )
    shape = (min(max(_DRAWN_ENTRIES // len(box.lo), _DRAWN[0]), _DRAWN[1]), len(box.lo))
    x = box.lo + (box.hi - box.lo) * torch.rand(shape, generator=random, dtype=torch.float64)
    if ball and ball.norm is not LINF:
        offsets = x - ball.centre
        lengths = offsets.norm(2 if ball.norm is L2 else 1, 1, keepdim=True)
        radii = ball.radius * torch.rand(len(x), 1, generator=random, dtype=torch.float64)
        x = ball.centre + offsets * (radii / lengths).clamp(max=1)
    return Samples(x)


def split(rows: Samples) -> tuple[Samples, Samples]:
    """Those to train on, and a tenth to hold out. The rows are in random order."""
    if len(rows.x) < 3:
        raise SettingError(
            f"The data has {len(rows.x)} of the 3 samples that it takes to train and to hold one out. "
            "Store x as (samples, ...).",
            "data",
        )
    places = torch.arange(len(rows.x))
    count = min(max(2, len(places) // _HELD_OUT_SHARE), _MOST_HELD_OUT, len(places) - 2)
    return rows[places[count:]], rows[places[:count]]
