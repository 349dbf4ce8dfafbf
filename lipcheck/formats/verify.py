"""Checks that a Graph computes what the original model does, before anything is proved about it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.formats.samples import samples_for
from lipcheck.graph import Box, Graph, Node, Value
from lipcheck.ops import Activation, BatchNorm, Opaque, Resample
from lipcheck.ops.pooling import Sparse
from lipcheck.ops.vector import Distance

Outputs = Sequence[Tensor | None]
Original = Callable[..., Outputs]
"""Takes one CPU tensor for each input of the graph. Gives each output and then each inner value, or None
where it cannot. An inner value may come as its `digest`."""

_SEED = 0x11C4EC
_SHARE_OF_CHANGE = 1e-4
"""The error that is always allowed, as a share of how far the output moves from one input to the next."""
_NOISE_RUNS = (2, 10)
"""A few runs can understate the noise by chance, so more are made before a reading is refused."""
_NOISE_MARGIN = 8
_DIGEST_SIZE = 251
"""A prime, so that the entries of one row or column of an image fall into different sums."""
_MASKED = -1e30


def verify(
    graph: Graph,
    original: Original,
    *,
    dtype: torch.dtype = torch.float32,
    admissible: Callable[[Value, Tensor], Tensor] = lambda _, x: x,
    input_range: Box | None = None,
    inner: Sequence[Value] = (),
) -> tuple[str, ...]:
    """Raise ModelError if the two differ on fresh inputs by more than rounding in `dtype` explains.

    `dtype` is the coarsest one that the original computes in, and the inputs come in it. `admissible`
    turns a random input into one that the original takes. Some inputs are drawn inside `input_range`.
    The `inner` values are compared as well, since a later ReLU can hide a misreading from the outputs.
    The result holds an assumption to record if some output could not be compared.
    """
    generator = torch.Generator().manual_seed(_SEED)
    drawn = samples_for(graph, input_range, generator)
    samples = [[admissible(v, x.to(dtype)) for v, x in zip(graph.inputs, xs, strict=True)] for xs in drawn]
    checks = [_Compared(value, True) for value in graph.outputs] + [
        _Compared(value, False) for value in inner
    ]
    with torch.no_grad():
        theirs = [
            [check.reduced(y) for check, y in zip(checks, original(*map(torch.clone, sample)), strict=True)]
            for sample in samples
        ]
        trials = [_SampleRun(graph, checks, sample, dtype, generator) for sample in samples]
        behind_jumps = _behind_jumps(graph)
        unchecked = []
        # Inner values come first, so that an error names the place where the two part.
        for place, check in sorted(enumerate(checks), key=lambda pair: pair[1].whole):
            value, expected = check.value, [outputs[place] for outputs in theirs]
            if value in behind_jumps and not check.whole:
                continue
            errors = [
                trial.error(check, y, _change(y, expected)) for trial, y in zip(trials, expected, strict=True)
            ]
            known = [error for error in errors if error is not None]
            # Rounding can carry one sample over a jump, but hardly all of them.
            if known and (all(known) if value in behind_jumps else any(known)):
                raise _mismatch(graph, value, max(known))
            if not known and value.size and check.whole:
                unchecked.append(f"'{_name(graph, value)}'")
    if not unchecked:
        return ()
    return (f"The reading of {', '.join(unchecked)} was not compared with a run of the original model.",)


def digest(x: Tensor) -> Tensor:
    """A few weighted sums to which every entry adds, except those that stand for minus infinity in a mask.

    A small tensor is its own digest.
    """
    flat = x.detach().flatten().cpu()
    if flat.numel() and not flat.min().item() >= _MASKED:
        flat = flat.masked_fill(flat.double() < _MASKED, 0.0)
    if len(flat) <= _DIGEST_SIZE:
        return flat.to(torch.float64, copy=True)
    count, rest = divmod(len(flat), _DIGEST_SIZE)
    sums = torch.nn.functional.pad(flat[len(flat) - rest :].double(), (0, _DIGEST_SIZE - rest))
    rows = flat[: len(flat) - rest].view(count, _DIGEST_SIZE)
    # In blocks, which stay in the cache while they are widened.
    for part, block in zip(_digest_weights(count), rows.split(256), strict=True):
        sums.addmv_(block.double().T, part)
    return sums / math.sqrt(count)


@lru_cache(maxsize=32)
def _digest_weights(count: int) -> tuple[Tensor, ...]:
    weights = torch.arange(count, dtype=torch.float64, device="cpu").square().cos()
    return (weights + weights.sign()).split(256)


@dataclass(frozen=True)
class _Compared:
    value: Value
    whole: bool
    """Whether it is compared entry by entry, or else by its digest."""

    def reduced(self, y: Tensor | None) -> Tensor | None:
        if y is None:
            return None
        return y.detach().cpu().double().flatten() if self.whole else digest(y)


class _SampleRun:
    """The graph's outputs for one sample. Rounding is only studied if a quick run does not agree."""

    def __init__(
        self,
        graph: Graph,
        checks: Sequence[_Compared],
        sample: list[Tensor],
        dtype: torch.dtype,
        generator: torch.Generator,
    ) -> None:
        self.graph, self.sample, self.limits, self.generator = graph, sample, torch.finfo(dtype), generator
        self.checks = set(checks)
        self.quick = self._run(torch.promote_types(dtype, torch.float32))
        self.precise: list[dict[_Compared, Tensor | None]] = []
        self.overflows = False

    def error(self, check: _Compared, expected: Tensor | None, change: float) -> float | None:
        """0 for agreement, None where nothing can be compared, or else the size of the difference."""
        quick = self.quick.get(check)
        if expected is None or quick is None:
            return None
        if expected.shape != quick.shape:
            return math.inf
        gap = _distance(quick, expected)
        if gap is not None and gap <= _SHARE_OF_CHANGE * change:
            return 0.0
        for runs in _NOISE_RUNS:
            while len(self.precise) <= runs:
                self.precise.append(self._run(torch.float64, noisy=bool(self.precise)))
            exact, *noisy = (outputs.get(check) for outputs in self.precise)
            for other in noisy:
                # At the edge of a root's domain, rounding decides whether there is a value at all.
                exact = None if exact is None or other is None else exact.where(other.isfinite(), math.nan)
            gap = _distance(exact, expected)
            noise = max(_distance(exact, other) or 0.0 for other in noisy)
            if gap is not None and gap <= _SHARE_OF_CHANGE * change + _NOISE_MARGIN * noise:
                return 0.0
            if gap is None or self.overflows:
                return None
        return gap

    def _run(self, dtype: torch.dtype, *, noisy: bool = False) -> dict[_Compared, Tensor | None]:
        """Every compared value that does not stand behind a node that cannot run."""
        live = {value: x.to(dtype) for value, x in zip(self.graph.inputs, self.sample, strict=True)}
        found: dict[_Compared, Tensor | None] = {}

        def note(value: Value) -> None:
            for check in self.checks.intersection([_Compared(value, True), _Compared(value, False)]):
                found[check] = check.reduced(live.get(value))

        for value in self.graph.inputs:
            note(value)
        for node in self.graph.nodes:
            if all(value in live for value in node.inputs):
                inputs = [live[value] for value in node.inputs]
                with suppress(ModelError):
                    result = self._disturbed(node, inputs) if noisy else node.op.run(*inputs)
                    live[node.output] = result.to(dtype)
            note(node.output)
            for value in self.graph.released[node]:
                live.pop(value, None)
        return found

    def _disturbed(self, node: Node, inputs: list[Tensor]) -> Tensor:
        result = node.op.run(*(self._rounded(node, x) for x in inputs))
        if node.op.kind == "norm":
            # Kernels subtract the mean after scaling, so their errors need not sum to zero as these would.
            moved = _distance(result, node.op.run(*inputs)) or 0.0
            result = result + moved / 4 * torch.randn(
                result.shape, generator=self.generator, dtype=result.dtype
            )
        if isinstance(
            node.op, BatchNorm
        ):  # Its bias may cancel the scaled mean, and not that one's rounding.
            scaled = (node.op.mean.tensor * node.op.slope).expand_as(result)
            result = result + (self._rounded(node, scaled) - scaled)
        if isinstance(node.op, Distance) and node.op.offset < math.inf:  # Its terms cancel.
            terms = node.op.terms(result)
            result = (result.square() + (self._rounded(node, terms) - terms)).abs().sqrt()
        return self._rounded(node, result)

    def _rounded(self, node: Node, x: Tensor) -> Tensor:
        """Disturb x as the original's arithmetic might, and note whether that arithmetic overflows."""
        if node.op.kind == "move" or not x.numel():
            return x
        sizes = x.abs().nan_to_num(0.0, 0.0, 0.0)
        peak = sizes.max().item()
        self.overflows |= (peak * peak if node.op.kind == "norm" else peak) > self.limits.max
        # Runtimes approximate smooth functions to an absolute error, and add half-precision terms in float32.
        smooth = isinstance(node.op, Activation) and not node.op.curve.homogeneous
        floor = 1.0 if smooth or node.op.kind == "recurrent" else self.limits.tiny
        roundings = 4 if self.limits.bits > 16 else 0.5
        if isinstance(node.op, Sparse):
            roundings = max(roundings, node.op.reach / 4, math.sqrt(node.op.terms) / 2)
        elif isinstance(node.op, Resample) and self.limits.bits > 16:
            # A resize rounds its coordinates, which are as large as the axis is long.
            roundings = max(roundings, *(taps.size / 4 for taps in node.op.axes.values()))
        noise = torch.randn(x.shape, generator=self.generator, dtype=torch.float32)
        return x + noise * sizes.clamp(min=floor) * (roundings * self.limits.eps)


def _distance(a: Tensor | None, b: Tensor | None) -> float | None:
    """The largest difference over the entries that are finite in both; None if there are none."""
    if a is None or b is None or a.shape != b.shape:
        return None
    gaps = (a - b).abs()
    if gaps.numel() and math.isfinite(gap := gaps.max().item()):
        return gap
    usable = gaps.isfinite()
    return gaps.where(usable, 0.0).max().item() if usable.any() else None


def _change(y: Tensor | None, outputs: Outputs) -> float:
    """Errors are judged against this and not against the output's size, which a large bias would inflate."""
    distances = (_distance(y, other) for other in outputs if other is not y)
    return min((distance for distance in distances if distance is not None), default=0.0)


def _behind_jumps(graph: Graph) -> set[Value]:
    behind: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.op, Opaque) or not behind.isdisjoint(node.inputs):
            behind.add(node.output)
    return behind


def _name(graph: Graph, value: Value) -> str:
    return graph.producers[value].name if value in graph.producers else value.name


def _mismatch(graph: Graph, value: Value, error: float) -> ModelError:
    how = f"by {error:.3g}" if error < math.inf else "in its shape"
    return ModelError(
        f"lipcheck's reading of the model differs from the model itself at '{_name(graph, value)}', {how}, "
        "so no bound would be a proof. Check that the model is in eval mode, draws no random numbers and "
        "keeps no state between calls. If so, report this as a bug."
    )
