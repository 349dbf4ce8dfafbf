"""The report of `estimate` and `check`."""

import re
from collections.abc import Sequence

from lipcheck.descriptions import listed_entries
from lipcheck.render.checks import baseline_blocks, check_blocks, check_cases
from lipcheck.render.document import Block, Case, Paragraph, ReportPage, Table
from lipcheck.render.facts import facts_of, scope_of, title_of
from lipcheck.render.figures import down, nearest, up
from lipcheck.render.gains import gain_blocks, gain_cases
from lipcheck.render.layers import depth_chart, interval_chart, largest_factors, layer_table
from lipcheck.report import Report, missing_flag

_REASONS_SHOWN = 12


def report_document(report: Report, command: str | None = None) -> ReportPage:
    verdict = [_headline(report), *_evidence(report), *largest_factors(report.layers)]
    verdict += [Paragraph(f"Assumed: {assumption}", "faint") for assumption in report.assumptions]
    details = [interval_chart(report.layers), depth_chart(report), *layer_table(report.layers)]
    details += _range_table(report)
    details += gain_blocks(report)
    if report.checks is None:
        summary, cases = verdict, _bound_cases(report)
    else:
        # Of a gate's report, only the gate's own verdict may look like one.
        verdict[0] = Paragraph(_headline(report).text)
        details += verdict
        summary = [*baseline_blocks(report), *check_blocks(report.checks)]
        cases = check_cases(report.checks)
    return ReportPage(
        title=title_of(command or ("estimate" if report.checks is None else "check"), report.model),
        data=report.to_dict(),
        details=details,
        summary=summary,
        facts=facts_of(report.model, report.input_shapes, report.options),
        notices=report.notices,
        cases=[*cases, *gain_cases(report)],
    )


def _range_table(report: Report) -> list[Block]:
    entries = listed_entries(report.options.get("input_range"))
    names = report.options.get("input_names") or ()
    # A range may be given by channel, and then its entries are not the model's.
    labels = names if len(names) == len(entries) else map(str, range(len(entries)))
    rows = [(name, f"{lo:.12g}", f"{hi:.12g}") for name, (lo, hi) in zip(labels, entries, strict=True)]
    return [Table("Input range", ("Entry", "From", "To"), rows)] if rows else []


def _headline(report: Report) -> Paragraph:
    network = report.network
    match network.status:
        case "certified":
            bound = up(network.upper, network.log10_upper)
            return Paragraph(
                f"certified: the Lipschitz constant is at most {bound} ({scope_of(report.options)}).", "good"
            )
        case "weights-only" if network.product is None:
            return Paragraph("weights-only: a layer has no bound, so there is no product.", "warning")
        case "weights-only":
            product = up(network.product, network.log10_product)
            return Paragraph(f"weights-only: the product of the layers' bounds is {product}.", "warning")
        case "unbounded":
            return Paragraph("unbounded: an operator has no finite constant. In the way:", "warning")
    return Paragraph("unsupported: part of the model has no proof. In the way:", "warning")


def _evidence(report: Report) -> list[Block]:
    network = report.network
    if network.status == "weights-only":
        advice = "Give" if network.product is None else "That assumes a chain and is no guarantee; give"
        return [Paragraph(f"{advice} {missing_flag(report)} for a proof.")]
    lines = _obstacles(network.reasons)
    if network.lower is not None:
        lines.append(f"It is at least {down(network.lower)}, the steepest slope observed.")
    if network.gap_reached is not None and (gap := report.options.get("gap")):
        within = "within" if network.gap_reached else "not within"
        lines.append(f"The two ends are {within} {nearest(100 * gap)}% of each other.")
    if network.status == "certified":
        lines.append(f"The layers' bounds alone give {up(network.product, network.log10_product)}.")
    return [Paragraph(line) for line in lines]


def _obstacles(reasons: Sequence[str]) -> list[str]:
    """A line for each cause, as a model repeats the same one in every block."""
    nodes: dict[str, list[str]] = {}
    for reason in reasons:
        node, *cause = re.split(r"(?<=\))(?=: )", reason, maxsplit=1)
        nodes.setdefault("".join(cause), []).append(node)
    shown = {cause: names[:_REASONS_SHOWN] for cause, names in list(nodes.items())[:_REASONS_SHOWN]}
    lines = [f"- {', '.join(names)}{cause}" for cause, names in shown.items()]
    if rest := len(reasons) - sum(map(len, shown.values())):
        lines.append(f"- and {rest} more, which the JSON report names.")
    return lines


def _bound_cases(report: Report) -> list[Case]:
    """An estimate has no limits, so nothing fails: what has no bound is skipped."""
    sentences = [
        block.text for block in (_headline(report), *_evidence(report)) if isinstance(block, Paragraph)
    ]
    cases = [Case("network", " ".join(sentences), skipped=report.network.status != "certified")]
    for layer in report.layers:
        upper = up(layer.upper, layer.log10_upper)
        detail = f"{layer.op}: lower {down(layer.lower)}, upper {upper} ({layer.method})"
        cases.append(Case(layer.name, detail, skipped=upper in ("-", "inf")))
    return cases
