"""The report of `finetune`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lipcheck.render.document import Block, Case, Chart, Mark, Paragraph, ReportPage, Table
from lipcheck.render.facts import facts_of, scope_of, title_of
from lipcheck.render.figures import down, nearest, up

if TYPE_CHECKING:
    from lipcheck.results.finetuning import Finetuning


def finetuning_document(result: Finetuning) -> ReportPage:
    before, verdict = result.before.report, _verdict(result)
    summary: list[Block] = [Paragraph(verdict, "good"), *_cost(result)]
    summary += [Paragraph(f"Assumed: {each}", "faint") for each in result.after.report.assumptions]
    if result.needs_tight:
        summary.append(
            Paragraph("The proof needs --tight, so give that to `lipcheck check` as well.", "faint")
        )
    summary.append(Paragraph(f"Wrote {result.output}" if result.output else "Nothing was written."))
    own = {"target": result.target, "keep": result.keep, "steps": result.steps}
    return ReportPage(
        title=title_of("finetune", before.model),
        data=result.to_dict(),
        details=[_figures(result), *([_chart(result)] if result.stages else [])],
        summary=summary,
        facts=facts_of(before.model, before.input_shapes, {**before.options, **own}),
        notices=result.notices,
        cases=[Case("finetune", verdict)],
    )


def _bounds(result: Finetuning) -> list[str]:
    return [up(each.upper, each.network.log10_upper) for each in (result.before, result.after)]


def _verdict(result: Finetuning) -> str:
    (before, after), target = _bounds(result), nearest(result.target, digits=12)
    scope = scope_of(result.before.report.options)
    if not result.changed:
        is_over = (result.before.upper or 0.0) > result.target
        relation = "is within the tolerance of" if is_over else "<="
        return f"The model already meets the target and is unchanged: {before} {relation} {target} ({scope})."
    return f"Proved at most {target}. Network bound: {before} before, {after} after ({scope})."


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{nearest(100 * share, digits=4)}%"


def _figures(result: Finetuning) -> Table:
    before, after = result.before, result.after
    rows = [("Proved bound", *_bounds(result))]
    if result.held_out:
        rows.append(("Error of the outputs", "-", _percent(result.error)))
    if result.agreement is not None:
        rows.append(("Predictions unchanged", "-", _percent(result.agreement)))
    if before.accuracy is not None:
        rows.append(("Accuracy", _percent(before.accuracy), _percent(after.accuracy)))
    if before.certified_accuracy is not None:
        shares = (each.certified_accuracy or 0.0 for each in (before, after))
        rows.append(
            (
                f"Certified at radius {nearest(result.radius)}",
                *(f"{down(100 * s, digits=4)}%" for s in shares),
            )
        )
    points = "points drawn from the region" if result.drawn else "held-out samples"
    title = f"On {result.held_out} {points}" if result.held_out else "The bound"
    return Table(title, ("Figure", "Before", "After"), rows)


def _cost(result: Finetuning) -> Iterator[Paragraph]:
    if not result.changed:
        return
    text = f"After {result.steps} steps the outputs are off by {_percent(result.error)} of their spread"
    if result.agreement is not None:
        text += f", and {_percent(result.agreement)} of the predictions are unchanged"
    yield Paragraph(f"{text}.")
    if result.warning:
        yield Paragraph(result.warning, "warning")


def _chart(result: Finetuning) -> Chart:
    marks = [
        Mark(
            math.log10(stage.bound),
            100 * stage.error,
            f"step {stage.step}: bound {stage.bound:.4g}, error {stage.error:.2%}",
        )
        for stage in result.stages
        if stage.bound > 0
    ]
    return Chart(
        title="Error against the bound, along the way",
        style="path",
        marks=marks,
        x_label="bound",
        y_label="error (%)",
        levels=[(f"not trained on, at the end: {_percent(result.error)}", 100 * result.error)],
        caption="Each point is a mean over some batches. Its bound steered the training, and is no proof.",
    )
