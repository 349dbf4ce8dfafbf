"""Runs a model before and after a rewrite: how far its outputs moved, and whether they moved as promised.

A figure comes from the user's samples. Random inputs serve only to find a reason to refuse.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from lipcheck.errors import RewriteError
from lipcheck.graph import Graph, Node, Value, run_flat
from lipcheck.ops import EVERYTHING, Box
from lipcheck.rewrite.rescale.homogeneity import scaled_values, scales_logits, weight_of

_ENTRIES_PER_BATCH = 2_000_000
_MOST_ERROR = 0.01
"""As a share of the outputs' length. Rounding stays far below it, and a factor gone astray does not."""
_MOST_FLATTENED = 0.5
_LEAST_RANGE, _LEAST_RANGE_PER_LAYER = 1e-4, 1e-6
"""An output is flat if its values lie within this share of its size, or within one step of its dtype."""
_FEW_STEPS, _COLLAPSE = 16, 10
"""Where the function changes, it is also flat if that share fell this many times, to so few steps."""
_MOST_NEW_TIES = 0.05
_WATCHED_SAMPLES = 5


@dataclass(frozen=True, kw_only=True)
class Drift:
    """Lengths are l2, over all the samples. A figure is None where it does not apply."""

    samples: int
    change: float
    """|new - old| / |old| for the outputs."""
    error: float | None
    """|new / alpha - old| / |old| for the outputs or logits that were to be scaled by alpha."""
    agreement: float | None
    """The share of predictions that are unchanged. As for the accuracies, each model runs in its dtype."""
    accuracy_before: float | None
    accuracy_after: float | None
    ties: float | None
    """The share of the new model's predictions that rounding to its dtype changes."""


@dataclass(frozen=True)
class _Results:
    outputs: Tensor
    scaled: Tensor

    def predictions(self) -> Tensor:
        """A single score is class 1 against 0."""
        if self.outputs.shape[1] > 1:
            return self.outputs.argmax(1)
        return ((self.scaled if self.scaled.shape[1] == 1 else self.outputs)[:, 0] > 0).long()


def random_inputs(graph: Graph, boxes: Mapping[Value, Box], seed: int) -> list[Tensor]:
    """For each input, samples that are uniform where its range is finite, and else normal."""
    work = sum(node.output.size for node in graph.nodes)
    count = max(2, min(64, _ENTRIES_PER_BATCH // max(1, work)))
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for value in graph.inputs:
        box, shape = boxes.get(value, EVERYTHING), (count, *value.shape)
        inside = box.lo + (box.hi - box.lo) * torch.rand(shape, generator=generator, dtype=torch.float64)
        normal = torch.randn(shape, generator=generator, dtype=torch.float64).clamp(box.lo, box.hi)
        samples.append(inside.where(inside.isfinite(), normal))
    return samples


def measure_drift(
    before: Graph, after: Graph, inputs: Sequence[Tensor], labels: Tensor | None, alpha: float | None
) -> Drift:
    """May raise ModelError, as may each function here that runs a graph."""
    old, new = _run(before, inputs), _run(after, inputs)
    was, now = (_run_as_stored(graph, inputs).predictions() for graph in (before, after))
    has_classes = labels is not None or _may_have_classes(before)
    return Drift(
        samples=len(old.outputs),
        change=_relative_distance(new.outputs, old.outputs),
        error=None if alpha is None else _relative_distance(new.scaled / alpha, old.scaled),
        agreement=_share(now == was) if has_classes else None,
        accuracy_before=None if labels is None else _share(was == labels),
        accuracy_after=None if labels is None else _share(now == labels),
        ties=_share(now != new.predictions()) if has_classes else None,
    )


def _may_have_classes(graph: Graph) -> bool:
    first, *others = graph.outputs
    return not others and first.size in first.shape and (first.size > 1 or scales_logits(graph))


def require_multiple(before: Graph, after: Graph, inputs: Sequence[Tensor], alpha: float) -> None:
    """Raises RewriteError unless the function was scaled by just alpha, and its dtype can hold that."""
    old, new, dtype = _run(before, inputs), _run(after, inputs), _stored_dtype(after)
    if not (error := _relative_distance(new.scaled / alpha, old.scaled)) <= _MOST_ERROR:
        raise RewriteError(
            f"The rescaled model differs from a multiple of the original by {error:.1%}. Its tensors may "
            "underflow, serve a second purpose, or meet an input that --fix holds. Choose a nearer target, "
            "save it in a wider dtype, or use `lipcheck finetune`."
        )
    new_ties = _ties(new.outputs, dtype) - _ties(old.outputs, dtype) if _may_have_classes(before) else 0.0
    if _is_flattened(old, new, dtype, _LEAST_RANGE) or new_ties > _MOST_NEW_TIES:
        raise RewriteError(
            f"The differences between the rescaled outputs would underflow {dtype}, or nearly so, and leave "
            "little more than a constant. Choose a nearer target, or save the model without a final "
            "softmax or the like."
        )
    _require_range(before, after, [x[:_WATCHED_SAMPLES] for x in inputs], dtype)


def require_varying(before: Graph, after: Graph, inputs: Sequence[Tensor]) -> None:
    """Raises RewriteError if outputs that depended on the input would be constants in their dtype."""
    dtype = _stored_dtype(after)
    if _is_flattened(_run(before, inputs), _run(after, inputs), dtype, _LEAST_RANGE_PER_LAYER, _FEW_STEPS):
        raise RewriteError(
            f"In {dtype} the new model would give nearly the same outputs for every input. Choose a higher "
            "target, or save the model in a wider dtype."
        )


def spread_left_on(before: Graph, after: Graph, inputs: Sequence[Tensor]) -> float:
    return spread_left(_run(before, inputs).outputs, _run(after, inputs).outputs)


def spread_left(old: Tensor, new: Tensor) -> float:
    """How much the new rows vary about their mean, as a share of the old ones. 1 if those are all alike."""
    before, after = (torch.dist(rows.double(), rows.double().mean(0)).item() for rows in (old, new))
    return after / before if (old != old[0]).any() else 1.0


def _is_flattened(
    old: _Results, new: _Results, dtype: torch.dtype, least_range: float, steps: int = 1
) -> bool:
    """Whether most outputs that varied do not, as behind a softmax of tiny logits."""
    limits = torch.finfo(dtype)

    def ranges(outputs: Tensor) -> Tensor:
        least, most = outputs.aminmax(dim=0)
        return (most - least) / most.abs().clamp(min=limits.tiny)

    before, after, floor = ranges(old.outputs), ranges(new.outputs), max(least_range, limits.eps)
    varied = before > 2 * floor
    flat = after <= (before / _COLLAPSE).clamp(max=steps * limits.eps).clamp(min=floor)
    return bool(varied.any()) and _share(flat[varied]) > _MOST_FLATTENED


def _require_range(before: Graph, after: Graph, inputs: Sequence[Tensor], dtype: torch.dtype) -> None:
    """The comparison runs in float64, and the user runs every hidden value in the model's own dtype."""
    old, new = (_rounding_losses(graph, inputs, dtype) for graph in (before, after))
    for name, loss in new.items():
        if loss > _MOST_ERROR >= old.get(name, 0.0):
            way = "underflow" if loss < math.inf else "overflow"
            raise _out_of_range(f"The rescaled output of '{name}' would {way}", dtype)


def _rounding_losses(graph: Graph, inputs: Sequence[Tensor], dtype: torch.dtype) -> dict[str, float]:
    """For each node the median over the samples, as a single value can lie near zero by chance."""
    losses = defaultdict(list)

    def watch(node: Node, value: Tensor) -> None:
        if value.any():
            losses[node.name].append(_relative_distance(value.to(dtype).double(), value))

    for sample in zip(*inputs, strict=True):
        graph.run(*sample, watch=watch)
    return {name: median(each) for name, each in losses.items()}


def _out_of_range(what: str, dtype: torch.dtype) -> RewriteError:
    return RewriteError(
        f"{what} {dtype}, and predictions would be lost. Choose a nearer target, or save the model in a "
        "wider dtype."
    )


def _run(graph: Graph, inputs: Sequence[Tensor]) -> _Results:
    both = graph.ending_at([*graph.outputs, *scaled_values(graph)])
    rows = run_flat(both, torch.cat([x.reshape(len(x), -1) for x in inputs], 1))
    return _Results(*rows.tensor_split([sum(value.size for value in graph.outputs)], 1))


def _run_as_stored(graph: Graph, inputs: Sequence[Tensor]) -> _Results:
    """A 16-bit model runs in float32 here, and only its results are rounded."""
    dtype = _stored_dtype(graph)
    results = _run(graph, [x.to(torch.promote_types(dtype, torch.float32)) for x in inputs])
    return _Results(results.outputs.to(dtype), results.scaled.to(dtype))


def _stored_dtype(graph: Graph) -> torch.dtype:
    dtypes = [weight.tensor.dtype for node in graph.nodes if (weight := weight_of(node.op))]
    floats = (dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1)
    return min(floats, key=lambda dtype: dtype.itemsize, default=torch.float32)


def _ties(outputs: Tensor, dtype: torch.dtype) -> float:
    return _share(outputs.to(dtype).argmax(1) != outputs.argmax(1))


def _relative_distance(new: Tensor, old: Tensor) -> float:
    """Over the entries where `old` is finite: random inputs can lie outside a model's domain."""
    finite = old.isfinite()
    distance, length = torch.dist(new[finite], old[finite]).item(), old[finite].norm().item()
    return distance / length if length else math.inf if distance else 0.0


def _share(flags: Tensor) -> float:
    return flags.double().mean().item()
