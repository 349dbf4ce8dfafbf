"""The report of `normalize`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lipcheck.render.document import Case, Paragraph, ReportPage, Table, Tone
from lipcheck.render.facts import facts_of, scope_of, title_of
from lipcheck.render.figures import down, nearest, network_bound, up
from lipcheck.report import Network

if TYPE_CHECKING:
    from lipcheck.results.normalization import Normalization


def normalization_document(result: Normalization) -> ReportPage:
    before, bound = result.before, _bound(result)
    summary = [Paragraph(bound, "good"), *_function(result), *_drift(result)]
    summary += [Paragraph(f"Assumed: {assumption}", "faint") for assumption in result.after.assumptions]
    summary.append(Paragraph(f"Wrote {result.output}" if result.output else "Nothing was written."))
    return ReportPage(
        title=title_of("normalize", before.model),
        data=result.to_dict(),
        details=[_layers(result)],
        summary=summary,
        facts=facts_of(before.model, before.input_shapes, {**before.options, "target": result.target}),
        notices=result.notices,
        cases=[Case("normalize", bound)],
    )


def _layers(result: Normalization) -> Table:
    old = {layer.name: up(layer.upper, layer.log10_upper) for layer in result.before.layers}
    rows = [
        (layer.name, layer.op, old.get(layer.name, "-"), up(layer.upper, layer.log10_upper))
        for layer in result.after.layers
        if layer.kind not in ("activation", "join") or layer.upper != 1
    ]
    return Table("Upper bounds of the layers", ("Layer", "Op", "Before", "After"), rows, text_columns=2)


def _network(network: Network) -> str:
    if network.status == "weights-only":
        return up(network.product, network.log10_product)
    return network_bound(network)


def _bound(result: Normalization) -> str:
    before, after = result.before.network, result.after.network
    change = f"{_network(before)} before, {_network(after)} after ({scope_of(result.before.options)})."
    target = nearest(result.target, digits=12)
    if tolerance := not result.changed and result.after.options.get("tolerance"):
        target += f", within a tolerance of {tolerance:g}"
    if after.status == "weights-only" and not result.per_layer:
        return (
            f"The product of the layers is at most {target}, which proves nothing for the network: {change}"
        )
    if not result.per_layer:
        return f"Proved at most {target}. Network bound: {change}"
    figure = "Their product, which is no proof" if after.status == "weights-only" else "Network bound"
    return f"Each chosen layer is proved at most {target}. {figure}: {change}"


def _function(result: Normalization) -> Iterator[Paragraph]:
    if result.alpha == 1 or not result.changed:
        yield Paragraph("The function is unchanged.")
    elif result.alpha is None:
        yield Paragraph(
            "Rescaling layers one by one changes the function. Test the model before use.", "warning"
        )
    else:
        options = result.before.options
        part = f" of '{name}'" if (name := options["until"] or options["module"]) else ""
        scaled = f"{'logits' if result.logits else 'outputs'}{part}"
        yield Paragraph(
            f"The {scaled} are {nearest(result.alpha)} times what they were. That changes the constant and "
            "not the robustness: every margin is scaled with the bound."
        )
        if result.slope is not None:
            yield Paragraph(f"The steepest slope observed in the new model is {down(result.slope)}.")
        if options["module"]:
            yield Paragraph(
                "That changes the function of the model around it. Test it before use.", "warning"
            )


def _drift(result: Normalization) -> Iterator[Paragraph]:
    if (drift := result.drift) is None:
        return
    text = f"On {drift.samples} samples the outputs moved by {nearest(100 * drift.change, digits=3)}%"
    if drift.error is not None and result.alpha != 1:
        text += f" (apart from that factor, by {nearest(100 * drift.error, digits=2)}%)"
    if drift.agreement is not None:
        text += f", and {round(drift.agreement * drift.samples)} predictions are unchanged"
    yield Paragraph(f"{text}.")
    if drift.accuracy_before is not None and drift.accuracy_after is not None:
        tone: Tone = "warning" if drift.accuracy_after < drift.accuracy_before else "plain"
        yield Paragraph(
            f"Accuracy: {drift.accuracy_before:.2%} before, {drift.accuracy_after:.2%} after.", tone
        )
