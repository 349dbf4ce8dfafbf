"""The report of `certify`."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence

from lipcheck.render.document import Bar, Chart, Mark, Paragraph, ReportPage, Table
from lipcheck.render.facts import facts_of, scope_of, title_of
from lipcheck.render.figures import down, nearest
from lipcheck.report import Certification

_CURVE_POINTS = 500


class _Survival:
    """The correct samples that last up to each radius: a proof includes its own, and a flip does not."""

    def __init__(self, result: Certification, *, attacked: bool = False) -> None:
        radii = result.attack_radii if attacked else result.radii
        samples = zip(radii, result.predictions, result.labels, strict=False)
        self.radii = sorted(radius for radius, predicted, label in samples if predicted == label)
        self.samples, self.ended = len(radii), bisect_right if attacked else bisect_left

    def count(self, radius: float) -> int:
        return len(self.radii) - self.ended(self.radii, radius)

    def share(self, radius: float) -> float:
        return self.count(radius) / self.samples


def certification_document(result: Certification) -> ReportPage:
    curve, attacked = _Survival(result), _Survival(result, attacked=True) if result.attack_radii else None
    summary = [
        Paragraph(
            f"Certified accuracy is {_percent(result.certified_accuracy)} at radius {nearest(result.radius)} "
            f"({scope_of(result.options)}).",
            "good" if result.certified_accuracy else "warning",
        ),
        *_attacked(result),
        Paragraph(
            f"Accuracy without perturbation is {_percent(result.accuracy)} on {curve.samples} samples."
        ),
    ]
    if radii := curve.radii:
        spread = (
            f"the median radius is {down(radii[(len(radii) - 1) // 2])} and the largest {down(radii[-1])}"
        )
        summary.append(Paragraph(f"Among the correct samples, {spread}."))
    summary += [Paragraph(f"Assumed: {assumption}", "faint") for assumption in result.assumptions]
    return ReportPage(
        title=title_of("certify", result.model),
        data=result.to_dict(),
        details=[_chart(curve, attacked, result), _table(curve, attacked, result.radius)],
        summary=summary,
        facts=facts_of(result.model, result.input_shapes, result.options),
        notices=result.notices,
    )


def _attacked(result: Certification) -> list[Paragraph]:
    if (left := result.attacked_accuracy) is None:
        return []
    if left == result.certified_accuracy:
        return [Paragraph("An attack flips every other correct sample, so that figure is exact.")]
    advice = "" if result.options.get("tight") else " --tight can bring the two closer."
    return [
        Paragraph(f"An attack leaves {_percent(left, math.ceil)}, so the truth lies between them.{advice}")
    ]


def _percent(share: float, rounded: Callable[[float], int] = math.floor) -> str:
    return f"{rounded(round(share * 1000, 6)) / 10:.1f}%"


def _table(curve: _Survival, attacked: _Survival | None, asked: float) -> Table:
    """The radius asked for, among round ones that span the samples' own."""
    reach = _finite(curve.radii)[-1:] or [0.0]
    step = float(down(reach[0] / 6, digits=1))
    steps = [float(nearest(step * count)) for count in range(12) if step * count <= reach[0]]
    rows = [
        (
            nearest(radius) + " (asked)" * (radius == asked),
            str(curve.count(radius)),
            Bar(curve.share(radius), _percent(curve.share(radius)).rjust(6)),
            _percent(attacked.share(radius), math.ceil) if attacked else "",
        )
        for radius in sorted({asked, *steps})
    ]
    return Table(
        "Samples proved correct within a radius",
        ("Radius", "Samples", "Certified accuracy", "Left by the attack"),
        rows,
    )


def _chart(curve: _Survival, attacked: _Survival | None, result: Certification) -> Chart:
    widest = max([result.radius, *_finite(curve.radii)])
    end = (
        min(max([widest, *_finite(attacked.radii if attacked else [])]), 4 * widest or math.inf) * 1.03 or 1.0
    )
    share = result.certified_accuracy
    return Chart(
        title="Certified accuracy against the radius",
        style="steps",
        marks=_marks(curve, end),
        second=_marks(attacked, end) if attacked else (),
        names=("proved", "left by the attack"),
        x_label=f"radius ({scope_of(result.options)})",
        y_label="accuracy (%)",
        levels=[(f"{_percent(share)} at radius {nearest(result.radius)}", 100 * share)],
    )


def _marks(curve: _Survival, end: float) -> list[Mark]:
    """Each step holds up to its own radius."""
    shown = [radius for radius in curve.radii if radius < end]
    radii = sorted({0.0, *shown[:: len(shown) // _CURVE_POINTS + 1], *shown[-1:], end})
    return [Mark(radius, 100 * curve.share(math.nextafter(radius, 0)), "") for radius in radii]


def _finite(radii: Sequence[float]) -> list[float]:
    return [radius for radius in radii if radius < 1e300]
