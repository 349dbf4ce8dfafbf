"""The report of `implicit`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lipcheck.render.document import Block, Case, Paragraph, ReportPage, Table
from lipcheck.render.facts import facts_of, scope_of, title_of
from lipcheck.render.figures import nearest, network_bound, up
from lipcheck.report import Report

if TYPE_CHECKING:
    from lipcheck.results.conversion import Candidate, Conversion, NewLayer


def conversion_document(result: Conversion) -> ReportPage:
    before, after = result.before, result.after
    if before is None or after is None:
        return _listing(result)
    old, new = network_bound(before.network), network_bound(after.network)
    summary: list[Block] = [_comparison(result, before, old, new), *_function(result), *_drift(result)]
    summary += [Paragraph(f"Assumed: {assumption}", "faint") for assumption in after.assumptions]
    summary.append(Paragraph(f"Wrote {result.output}" if result.output else "Dry run: nothing was written."))
    return ReportPage(
        title=title_of("implicit", result.model),
        data=result.to_dict(),
        details=[_new_layers(result)] if result.layers else [],
        summary=summary,
        facts=facts_of(result.model, before.input_shapes, before.options),
        notices=result.notices,
        cases=[Case("implicit", f"Network bound: {old} before, {new} after.")],
    )


def _listing(result: Conversion) -> ReportPage:
    rows = [
        (each.name, f"no: {each.obstacle}" if each.obstacle else f"yes: {_form(each)}")
        for each in result.candidates
    ]
    count = sum(each.obstacle is None for each in result.candidates)
    text = (
        f"{count} of {len(rows)} linear layers can be replaced. Choose with --layer GLOB, such as '*'."
        if count
        else "No layer can be replaced: that takes a dense layer with an activation after it."
    )
    return ReportPage(
        title=title_of("implicit", result.model),
        data=result.to_dict(),
        details=[Table("Linear layers", ("Layer", "Candidate"), rows, text_columns=2)] if rows else [],
        summary=[Paragraph(text)],
        facts=facts_of(result.model, {}, {}),
        notices=result.notices,
        cases=[Case("implicit", text)],
    )


def _form(layer: Candidate | NewLayer) -> str:
    return f"{layer.in_features} to {layer.out_features}, {layer.activation}"


def _new_layers(result: Conversion) -> Table:
    rows = [(each.name, ", ".join(each.replaces), _form(each), up(each.upper)) for each in result.layers]
    return Table("Implicit layers", ("Layer", "Replaces", "Form", "l2 bound"), rows, text_columns=3)


def _comparison(result: Conversion, before: Report, old: str, new: str) -> Table:
    rows = [(f"Network bound ({scope_of(before.options)})", old, new)]
    if result.parameters:
        rows.append(("Parameters", f"{result.parameters[0]:,}", f"{result.parameters[1]:,}"))
    if (drift := result.drift) and drift.accuracy_before is not None and drift.accuracy_after is not None:
        rows.append(("Accuracy", f"{drift.accuracy_before:.2%}", f"{drift.accuracy_after:.2%}"))
    return Table("The model", ("Measure", "Before", "After"), rows)


def _function(result: Conversion) -> Iterator[Paragraph]:
    if result.fitted_on:
        yield Paragraph(
            f"The new layers were fitted on {result.fitted_on:,} samples, which changes the function. "
            "Test the model before use.",
            "warning",
        )
    elif result.layers and not result.iterations:
        yield Paragraph("The new layers start at W = 0, so the function is unchanged.", "good")
    if result.iterations:
        counts = ", ".join(f"{count} for '{name}'" for name, count in result.iterations.items())
        yield Paragraph(
            f"The ONNX file runs a fixed number of iterations: {counts}. The figures under After are for "
            "that file, which was certified afresh. Too few iterations change the function: compare the two "
            "with --holdout."
        )


def _drift(result: Conversion) -> Iterator[Paragraph]:
    if (drift := result.drift) is None:
        return
    kind = "other samples" if result.fitted_on else "samples"
    text = f"On {drift.samples:,} {kind} the outputs moved by {nearest(100 * drift.change, digits=3)}%"
    if drift.agreement is not None:
        text += f", and {round(drift.agreement * drift.samples):,} predictions are unchanged"
    yield Paragraph(f"{text}.")
