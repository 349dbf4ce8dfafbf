"""A report's layers, as a table and as charts."""

import math
from collections.abc import Sequence

from lipcheck.render.document import Bar, Block, Chart, Mark, Paragraph, Table
from lipcheck.render.figures import down, up
from lipcheck.report import Layer, Report

_SHORT_TABLE = 40
_BELOW_THE_LINE = (
    "The line goes layer by layer. The proof for the whole network takes them together, and ends lower."
)


def layer_table(layers: Sequence[Layer]) -> list[Block]:
    logs = [_factor(layer) for layer in layers]
    total, largest = sum(map(abs, logs)), max(map(abs, logs), default=0)
    padded = any(layer.readings and layer.readings.option == "padding" for layer in layers)
    uppers = ("Zero-padded", "Any padding") if padded else ("Upper",)
    rows = [
        (
            layer.name,
            layer.op,
            down(layer.lower),
            "no rule" if layer.upper is None else up(layer.upper, layer.log10_upper),
            *[up(layer.worst_upper)] * padded,
            Bar(log / largest, f"{round(100 * log / total)}%") if log else "",
        )
        for layer, log in zip(layers, logs, strict=True)
        if len(layers) <= _SHORT_TABLE or not _is_neutral(layer)
    ]
    blocks: list[Block] = []
    if rows:
        blocks.append(
            Table("Layers", ("Layer", "Op", "Lower", *uppers, "Share of log"), rows, text_columns=2)
        )
    if hidden := len(layers) - len(rows):
        blocks.append(Paragraph(f"Not shown: {hidden} layers of bound 1. The JSON report has all.", "faint"))
    return blocks


def largest_factors(layers: Sequence[Layer]) -> list[Block]:
    """Where to look first in a table too long to take in."""
    largest = [layer for layer in sorted(layers, key=_factor, reverse=True)[:3] if _factor(layer) > 0]
    if len(layers) <= _SHORT_TABLE or not largest:
        return []
    listed = ", ".join(f"{layer.name} ({up(layer.upper, layer.log10_upper)})" for layer in largest)
    return [Paragraph(f"Largest bounds: {listed}.")]


def _is_neutral(layer: Layer) -> bool:
    return layer.kind != "linear" and layer.upper == 1


def _factor(layer: Layer) -> float:
    """The layer's term in the logarithm of the product, without what is only rounding."""
    log = _log10(layer.upper, layer.log10_upper) or 0.0
    return log if abs(log) > 1e-4 and layer.kind != "embedding" and layer.inside is None else 0.0


def _log10(value: float | None, known: float | None = None) -> float | None:
    if known is not None and math.isfinite(known):
        return known
    return math.log10(value) if value and 0 < value < math.inf else None


def interval_chart(layers: Sequence[Layer]) -> Chart:
    marks = [
        Mark(
            depth,
            log,
            f"{layer.name}: {down(layer.lower)} to {up(layer.upper, layer.log10_upper)}",
            _log10(layer.lower),
            layer.name,
        )
        for depth, layer in enumerate(layers, 1)
        if (log := _log10(layer.upper, layer.log10_upper)) is not None
    ]
    return Chart(
        title="Each layer alone",
        caption="A ring is the steepest slope observed, and a dot the proved bound. The truth lies between.",
        style="intervals",
        marks=marks,
        x_label="layer, in order",
        y_label="constant (log scale)",
        logarithmic=True,
    )


def depth_chart(report: Report) -> Chart:
    network = report.network
    chained = network.status == "weights-only"
    marks, running = [], 0.0
    for depth, layer in enumerate(report.layers, 1):
        running += _factor(layer)
        log = running if chained else layer.log10_so_far
        if log is not None and math.isfinite(log):
            marks.append(Mark(depth, log, f"up to {layer.name}: {up(math.inf, log)}", name=layer.name))
    levels = {
        f"proved {up(network.upper, network.log10_upper)}": _log10(network.upper, network.log10_upper),
        f"observed {down(network.lower)}": _log10(network.lower),
    }
    return Chart(
        title="The product through depth (no guarantee)" if chained else "The bound's growth through depth",
        caption=_BELOW_THE_LINE
        if marks and (network.log10_upper or 0) < marks[-1].y - 0.01 and not chained
        else "",
        style="line",
        marks=marks,
        x_label="layer, in order",
        y_label="up to here (log scale)",
        logarithmic=True,
        levels=[(name, log) for name, log in levels.items() if log is not None],
    )
