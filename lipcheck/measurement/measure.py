"""One analysis of a loaded model, and the files that it can leave."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lipcheck import interrupts
from lipcheck.analysis import Findings, analyse, analyse_weights
from lipcheck.errors import UsageError
from lipcheck.files import File, staged
from lipcheck.formats.aliases import aliases_of
from lipcheck.formats.model import Model
from lipcheck.graph import Answer, Graph
from lipcheck.measurement.problem import (
    assumptions_of,
    graph_of,
    in_model_units,
    input_units,
    needs_graph,
    problem_of,
)
from lipcheck.measurement.requirements import output_ranges
from lipcheck.measurement.sizes import size_assumption
from lipcheck.options.arrays import read_npz
from lipcheck.options.samples import read_inputs
from lipcheck.options.settings import Settings
from lipcheck.proof.certificate import Certificate
from lipcheck.ranks import rank
from lipcheck.report import Network, Report, magnitude, strict_json

_TELLS_LITTLE = 10**6


@dataclass(frozen=True, eq=False)
class Measurement:
    report: Report
    findings: Findings
    graph: Graph | None
    settings: Settings

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """Of an input in a witness. Several inputs lie end to end."""
        return self.graph.inputs[0].shape if self.graph and len(self.graph.inputs) == 1 else (-1,)

    def save_certificate(
        self, path: File | None, answers: Mapping[str, Answer] | None = None
    ) -> tuple[str, ...]:
        """Returns notices. With `answers`, which prove a requirement, the network needs no bound."""
        if path is None:
            return ()
        if self.report.network.status != "certified" and answers is None:
            return (f"There is no bound to prove, so {path} was not written.",)
        path = Path(path).expanduser()
        if self.findings.interrupted and _claim_in(path) <= self.findings.certificate.log10_upper:
            return (f"{path} is kept, as it claims a bound at least as low as this unfinished run's.",)
        made_for = {
            **self.report.options,
            "input_shapes": list(self.report.input_shapes.values()),
            "depends_on_limit": self.report.network.depends_on_limit,
        }
        if rank() == 0:
            own = self.findings.certificate
            replace(own, answers={**own.answers, **(answers or {})}, made_for=strict_json(made_for)).save(
                path
            )
        return ()

    def save_witness(self, path: File) -> None:
        """The two inputs are in the model's own units, and the slope in those of the report."""
        witness, graph = self.findings.witness, self.graph
        if graph is None or witness is None:
            raise UsageError("No slope was observed, so there is no pair to save. Leave out --witness.")
        shape = self.sample_shape
        first, second = in_model_units(torch.stack([witness.first, witness.second]), graph, self.settings)
        path = Path(path).expanduser()
        if rank() == 0 and not (self.findings.interrupted and _slope_in(path) >= witness.slope):
            with staged(path) as draft, draft.open("wb") as file:
                np.savez(file, x1=first.reshape(shape), x2=second.reshape(shape), slope=witness.slope)


class CutShort(KeyboardInterrupt):
    """Ctrl-C ended a search. Only a command that can report an unfinished measurement catches this."""

    def __init__(self, measured: Measurement) -> None:
        super().__init__()
        self.measured = measured


def _claim_in(certificate: Path) -> float:
    """Its logarithm. NaN, which wins no comparison, where there is no certificate."""
    with suppress(UsageError):
        return Certificate.load(certificate).log10_upper
    return math.nan


def _slope_in(witness: Path) -> float:
    with suppress(UsageError, TypeError, ValueError):
        return float(read_npz(witness, ["slope"])["slope"])
    return math.nan


def require_writable(model: Model, **outputs: File | None) -> None:
    """Refuse before the long work what would fail after it."""
    for name, given in outputs.items():
        if given is not None and model.graph is None:
            raise needs_graph(name)


@torch.inference_mode(False)
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def measure(
    model: Model,
    settings: Settings,
    *,
    observe: bool = True,
    refine: bool = False,
    limit: float | None = None,
    data: Any = None,
    replaying: Certificate | None = None,
) -> Measurement:
    """`observe`, `refine` and `limit` are those of `Effort`. With a certificate, nothing is searched for."""
    interrupts.raise_if_pending()
    graph, effort = graph_of(model, settings), settings.effort(observe=observe, refine=refine, limit=limit)
    assumptions = assumptions_of(model, settings)
    if graph is None:
        findings = analyse_weights(model.layers, settings.norm, effort, certificate=replaying)
    else:
        problem = problem_of(model, settings)
        starts = None if data is None else read_inputs(data, graph).flatten(1) / input_units(graph, settings)
        findings = analyse(problem, effort, data=starts, certificate=replaying)
        if problem.any_size:
            assumptions += (size_assumption(problem.graph, problem.resized),)
    outputs = None
    if findings.gains and settings.has_region:
        outputs, decided = output_ranges(
            model, replace(settings, gap=None) if findings.interrupted else settings, replaying
        )
        certificate = replace(
            findings.certificate, answers={**findings.certificate.answers, **decided.answers}
        )
        findings = replace(
            findings, certificate=certificate, interrupted=findings.interrupted or decided.interrupted
        )
    aliases = aliases_of(model)
    report = Report(
        network=findings.network,
        layers=tuple(
            replace(row, aliases=aliases.get(row.name, ())) if row.kind == "linear" else row
            for row in findings.layers
        ),
        model=model.source,
        input_shapes={value.name: value.shape for value in graph.inputs} if graph else {},
        options=settings.to_options(model.request),
        assumptions=assumptions,
        notices=(
            *model.notices,
            *findings.notices,
            *_unused(findings, settings),
            *_on_the_gap(findings, settings),
        ),
        gains=findings.gains,
        outputs=outputs,
    )
    measured = Measurement(report, findings, graph, settings)
    if findings.interrupted:
        interrupts.heed()
        raise CutShort(measured)
    return measured


def _unused(findings: Findings, settings: Settings) -> Iterator[str]:
    if findings.network.status == "weights-only" and settings.has_region:
        yield "Weights alone have no inputs, so --input-range changes none of these figures."
    if settings.gains and findings.network.status != "certified":
        yield "The network has no bound, so --gains has none either."


def _on_the_gap(findings: Findings, settings: Settings) -> Iterator[str]:
    network = findings.network
    if settings.gap and network.status != "certified":
        yield "The network has no bound, so there is no gap to close."
        return
    if network.gap_reached is not False or findings.interrupted:
        return
    if network.depends_on_limit:
        yield "The search ended before the gap was reached, as it stops once the limit is decided."
        return
    yield "The gap was not reached, and both ends hold all the same."


def on_closing_the_gap(report: Report, settings: Settings) -> Iterator[str]:
    """For a run whose user wants a closer bound. A gate that has passed needs none."""
    if report.network.gap_reached is not False or report.network.depends_on_limit:
        return
    longer = "a longer --timeout" if settings.timeout else "more time with --timeout SECONDS"
    smaller = "a smaller region" if settings.has_region else "an --input-range"
    yield f"To narrow the gap, give {longer}, or {smaller}."


def on_profiling(network: Network) -> Iterator[str]:
    upper = magnitude(network.upper, network.log10_upper) if network.status == "certified" else None
    if upper is not None and network.lower and upper > _TELLS_LITTLE * Decimal(network.lower):
        yield (
            "The bound is over a million times the steepest slope seen, so `lipcheck profile --data` asks "
            "the more useful question."
        )
