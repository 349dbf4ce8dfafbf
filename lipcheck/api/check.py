"""The gate: measure a model, and compare its bounds with limits."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from lipcheck import deadline
from lipcheck.errors import Interrupted, UsageError
from lipcheck.files import File, write_text
from lipcheck.formats.model import Model
from lipcheck.gate import Limits, judge, judge_module
from lipcheck.measurement.decision import decide, with_slopes_confirmed
from lipcheck.measurement.demands import Demands, Outcome
from lipcheck.measurement.measure import CutShort, Measurement, measure, on_profiling, require_writable
from lipcheck.measurement.models import ModelLike, open_model, open_parts
from lipcheck.options.keywords import SearchOptions, takes
from lipcheck.options.settings import Settings
from lipcheck.ranks import rank
from lipcheck.report import Check, Report, require_eval_mode
from lipcheck.storage.witnesses import save_violations

if TYPE_CHECKING:
    from lipcheck.gate.baseline import Baseline

BaselineLike = str | Path | Report | Mapping[str, Any]


@takes(SearchOptions)
def check(
    module_or_path: ModelLike,
    *,
    max_bound: float | None = None,
    max_layer: float | Mapping[str, float] | None = None,
    max_module: Mapping[str, float] | None = None,
    baseline: BaselineLike | None = None,
    max_growth: float | None = None,
    slope_range: Mapping[str, tuple[float, float]] | None = None,
    increasing: str | Sequence[str] | None = None,
    decreasing: str | Sequence[str] | None = None,
    output_range: Mapping[str, tuple[float, float]] | None = None,
    property: File | Sequence[File] | None = None,
    tolerance: float = 0.0,
    update_baseline: bool = False,
    data: Any = None,
    witness: File | None = None,
    certificate: File | None = None,
    **options: Unpack[SearchOptions],
) -> Report:
    """Compare a model's proved bounds with limits. The report is true only if every limit is proved to hold.

    With `tight` on a region, it branches until the network's limit is proved or seen to be broken.

    Args:
        max_bound: The limit on the whole network.
        max_layer: The limit on every dense and convolution layer, or a mapping from globs to limits.
        max_module: A mapping from globs to the limit on each matching submodule, taken alone on all inputs.
        baseline: An earlier report, its `to_dict()`, or the path of its JSON.
        max_growth: The network's limit is `1 + max_growth` times the baseline's bound. Default 0.05.
        slope_range: A mapping from `OUTPUT/INPUT` to the least and the most that this slope may be. Names
            may be globs, and ends infinite. Each entry that matches is one check.
        increasing: Inputs in which no output may fall, or as `OUTPUT/INPUT` that one output.
        decreasing: Inputs in which no output may rise.
        output_range: A mapping from outputs to the least and the most that each may be.
        property: A .vnnlib file, or several. Each is one check, which passes if no input meets all of it.
        tolerance: Widens every limit by this fraction, for what rounding leaves. The report records it.
        witness: An .npz to write, with the first violation of each kind: `x1` and `x2` for a slope, and `x`
            for an output or a property. Without a violation, an earlier run's file is removed.
        update_baseline: Write this model's report to the path `baseline`, if the other limits hold.

    The other options are those of `estimate`. No config file is read.

    Raises:
        LipcheckError: There is no limit, a glob matches nothing, or the baseline is not comparable.
        Interrupted: Ctrl-C ended a search. Its `report` has the verdicts so far.
    """
    limits = Limits.of(
        max_bound=max_bound,
        max_layer=max_layer,
        max_module=max_module,
        max_growth=max_growth,
        tolerance=tolerance,
        slope_range=slope_range,
        increasing=increasing,
        decreasing=decreasing,
        output_range=output_range,
        property=property,
        has_baseline=baseline is not None or update_baseline,
    )
    settings = Settings.of(**options)
    destination = _replaceable(baseline) if update_baseline else None
    earlier = None if baseline is None or destination else baseline_of(baseline)
    if earlier:
        earlier.bound()
    model = open_model(module_or_path, settings)
    require_eval_mode(model.assumptions)
    demands = Demands.of(model, settings, limits)
    require_writable(model, witness=witness, certificate=certificate)
    with deadline.share(_share_for_bounds(limits, settings)):
        modules, assumptions = _check_modules(model, settings, limits)
        try:
            # What becomes a baseline is measured as if there were no limits.
            fresh = measure(model, settings, data=data) if destination else None
            earlier = _own_baseline(fresh.report) if fresh else earlier
            measured, report = decide(model, settings, limits, earlier, data, fresh)
        except CutShort as early:
            measured, report = early.measured, judge(early.measured.report, limits, earlier)
    is_private = data is not None or settings.around is not None
    report, steep = with_slopes_confirmed(model, measured, report, is_private=is_private)
    outcome = demands.decided(interrupted=measured.findings.interrupted)
    notices = (
        *_save_proof(certificate, measured, outcome),
        *save_violations(
            witness, [*steep, *outcome.violations], measured.sample_shape, is_finished=not outcome.interrupted
        ),
        *on_profiling(report.network),
    )
    report = replace(
        report,
        checks=(*(report.checks or ()), *modules, *outcome.checks) or None,
        assumptions=tuple(dict.fromkeys((*report.assumptions, *assumptions))),
        notices=(*report.notices, *notices),
    )
    if outcome.interrupted:
        raise Interrupted(report)
    return _update(destination, fresh.report, report) if destination and fresh else report


def _share_for_bounds(limits: Limits, settings: Settings) -> float:
    """Of a timeout. The requirements come second, and so get what the bounds leave too."""
    if not limits.has_requirements:
        return 1.0
    return 0.5 if limits.has_bounds or settings.gains or settings.gap else 0.1


def _save_proof(path: File | None, measured: Measurement, outcome: Outcome) -> tuple[str, ...]:
    if path is not None and outcome.checks and outcome.interrupted and Path(path).expanduser().is_file():
        return (f"{path} is kept, as this run did not finish its requirements.",)
    proves_any = any(check.verdict == "pass" for check in outcome.checks)
    return measured.save_certificate(path, outcome.answers if proves_any else None)


def _check_modules(model: Model, settings: Settings, limits: Limits) -> tuple[list[Check], list[str]]:
    """The checks, and what they take for granted."""
    alone = Settings.of(
        norm=settings.norm.name,
        tight=settings.tight,
        any_size=settings.any_size,
        device=settings.device,
        seed=settings.seed,
    )
    checks: list[Check] = []
    assumptions: list[str] = []
    chosen = limits.on_modules(model.parts)
    for done, (name, part) in enumerate(open_parts(model, list(chosen))):
        limit = chosen[name]
        # The parts and then the network share what is left of a timeout.
        with deadline.share(1 / (len(chosen) - done + 1)):
            _, report = decide(part, alone, Limits.of(max_bound=limit, tolerance=limits.tolerance), None)
        checks.append(judge_module(name, report, limit, limits.tolerance))
        assumptions += report.assumptions
    return checks, assumptions


def baseline_of(source: BaselineLike) -> Baseline:
    from lipcheck.gate.baseline import Baseline  # Imports pydantic.

    return Baseline.of(source)


def _replaceable(baseline: object) -> Path:
    if not isinstance(baseline, str | Path):
        raise UsageError("--update-baseline needs the file to write. Add --baseline REPORT.json.")
    path = Path(baseline).expanduser()
    if path.exists() and path.stat().st_size:
        baseline_of(path)  # A file that is no report is not ours to overwrite.
    return path


def _own_baseline(measured: Report) -> Baseline:
    if measured.network.status != "certified":
        raise UsageError(
            f"A baseline needs a proved bound, and this model is {measured.network.status}. "
            "`lipcheck estimate` says what is in the way."
        )
    return baseline_of(measured)


def _update(destination: Path, measured: Report, report: Report) -> Report:
    notice = f"Left the baseline {destination} as it was, because a limit does not hold."
    if report.passed:
        if rank() == 0:
            write_text(destination, json.dumps(measured.to_dict(), indent=2) + "\n")
        notice = f"Wrote the baseline {destination}."
    return replace(report, notices=(*report.notices, notice))
