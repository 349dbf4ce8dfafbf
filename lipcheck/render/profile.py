"""The report of `profile`. Its words and colours stay apart from those of a proof."""

import math
from collections.abc import Iterator, Sequence
from io import BytesIO

import numpy as np

from lipcheck.observations import Observation, Profile, Stretch
from lipcheck.render.document import Block, Case, Chart, Mark, Paragraph, Picture, ReportPage, Table
from lipcheck.render.facts import facts_of, scope_of, title_of
from lipcheck.render.figures import growth, nearest

_CURVE_POINTS, _SAMPLES_SHOWN, _LAYERS_SHOWN = 400, 5, 200
_SMALLEST_IMAGE, _LARGEST_IMAGE = 4, 768


def profile_document(result: Profile) -> ReportPage:
    summary = [*_headline(result), *_comparison(result)]
    summary += [
        Paragraph(f"{each.name} {_finding(each)}", "bad" if each.violations else "plain")
        for each in result.checks
    ]
    summary += [Paragraph(f"Assumed: {assumption}", "faint") for assumption in result.assumptions]
    details = [*_slope_chart(result), *_sample_tables(result), *_picture(result), *_layer_blocks(result)]
    return ReportPage(
        title=title_of("profile", result.model),
        data=result.to_dict(),
        details=details,
        summary=summary,
        facts=[
            *facts_of(result.model, result.input_shapes, result.options),
            ("Data SHA-256", result.data_sha256),
        ],
        notices=result.notices,
        cases=[
            Case(each.name, _finding(each), each.verdict if each.violations else None)
            for each in result.checks
        ],
    )


def _figure(value: float | None) -> str:
    return nearest(value, digits=4)


def _headline(result: Profile) -> Iterator[Paragraph]:
    spread, coverage, count = result.distribution, result.coverage, len(result.slopes)
    least, median, most = (_figure(spread[name]) for name in ("min", "median", "max"))
    seen = f"at {count:,} samples runs from {least} to {most}, with a median of {median}"
    yield Paragraph(
        f"observed: the slope {seen if count > 1 else f'at the one sample is {most}'} "
        f"({scope_of(result.options)}). That is no bound: other inputs can be steeper."
    )
    share, confidence = f"{coverage.share:.0%}", f"{coverage.confidence:.0%}"
    if coverage.slope is None:
        fewest = math.ceil(math.log1p(-coverage.confidence) / math.log(coverage.share))
        yield Paragraph(f"It takes {fewest} samples to tell a slope that covers {share} of unseen inputs.")
    else:
        yield Paragraph(
            f"With {confidence} confidence, {share} of unseen inputs have a slope of at most "
            f"{_figure(coverage.slope)}, if all are drawn independently from the same source."
        )
    if broken := result.slopes.count(math.inf):
        yield Paragraph(
            f"The slope is not finite at {broken:,} of them, such as {result.steepest[0].name}.", "warning"
        )


def _comparison(result: Profile) -> Iterator[Paragraph]:
    if (since := result.baseline) is None:
        return
    least, median, most = (growth(1 + each) for each in (since.least, since.median, since.most))
    yield Paragraph(
        f"Since the baseline, the slopes changed by {least} to {most}, with a median of {median}."
    )
    if layer := next((each for each in result.layers if each.name == result.grew_most), None):
        yield Paragraph(f"The layer whose own stretch grew most is {layer.name}, by {growth(layer.growth)}.")


def _finding(check: Observation) -> str:
    is_growth = check.name == "max-growth"
    limit, worst = (
        growth(1 + each) if is_growth else nearest(each, digits=6) for each in (check.limit, check.worst)
    )
    count = f"{check.violations:,} of the samples" if check.violations else "no sample"
    most = f"The most is {worst}, at {check.sample}."
    return f"{check.verdict}: {count} over the limit of {limit}. {most}"


def _slope_chart(result: Profile) -> Iterator[Block]:
    slopes, count = sorted(filter(math.isfinite, result.slopes)), len(result.slopes)
    if not slopes:
        return
    ranks = sorted({*range(0, len(slopes), len(slopes) // _CURVE_POINTS + 1), len(slopes) - 1})
    limits = [("limit", each.limit) for each in result.checks if each.name == "max-slope"]
    levels = [*limits, (f"covers {result.coverage.share:.0%}", result.coverage.slope)]
    yield Chart(
        title="The slopes, from the flattest sample to the steepest",
        style="steps",
        marks=[Mark(0, slopes[0], ""), *(Mark(100 * (rank + 1) / count, slopes[rank], "") for rank in ranks)],
        x_label="share of the samples (%)",
        y_label="slope",
        levels=[(f"{name}: {_figure(y)}", y) for name, y in levels if y is not None and y <= 4 * slopes[-1]],
    )


def _sample_tables(result: Profile) -> Iterator[Block]:
    yield Table(
        "Slopes",
        ("Samples", "Least", "25%", "Median", "75%", "95%", "Most"),
        [(f"{len(result.slopes):,}", *map(_figure, result.distribution.values()))],
    )
    rows = [(each.name, _figure(each.slope)) for each in result.steepest[:_SAMPLES_SHOWN]]
    yield Table("Steepest samples", ("Sample", "Slope"), rows)
    if result.baseline and result.baseline.most > 0:
        grown = [
            (
                each.name,
                _figure(each.before),
                _figure(each.slope),
                growth(each.slope / each.before if each.before else None),
            )
            for each in result.baseline.samples[:_SAMPLES_SHOWN]
        ]
        yield Table("Samples that grew most", ("Sample", "Before", "Now", "Growth"), grown)


def _layer_blocks(result: Profile) -> Iterator[Block]:
    layers: Sequence[Stretch] = result.layers
    if not layers:
        return
    yield Chart(
        title="The steepest direction, layer by layer",
        style="intervals",
        marks=[
            Mark(
                place,
                math.log10(each.max),
                _label(each),
                math.log10(each.median) if each.median else None,
                each.name,
            )
            for place, each in enumerate(layers, 1)
            if each.max
        ],
        x_label="linear layers, in the order they run",
        y_label="length of the direction",
        logarithmic=True,
        caption="It starts at length 1. A ring is the median over the samples, and a dot the largest.",
    )
    headers = ("Layer", "Median", "Most", "Own stretch", *["Growth"] * bool(result.baseline))
    # A pull request's comment has room for 65,536 characters.
    ranked = sorted(layers, key=lambda each: -(each.growth or each.own or 0))
    shown = {each.name for each in ranked[:_LAYERS_SHOWN]}
    rows = [
        (each.name, _figure(each.median), _figure(each.max), _figure(each.own), growth(each.growth))[
            : len(headers)
        ]
        for each in layers
        if each.name in shown
    ]
    yield Table("Stretch from the input to behind each layer", headers, rows)
    if hidden := len(layers) - len(rows):
        yield Paragraph(f"Not shown: {hidden} more layers that stretch or grew less. JSON has all.", "faint")


def _label(layer: Stretch) -> str:
    return f"{layer.name}: median {_figure(layer.median)}, at most {_figure(layer.max)}"


def _picture(result: Profile) -> Iterator[Block]:
    """For an input with two long axes, and one or three channels before or behind them."""
    if result.direction is None or result.direction.ndim < 4 or not result.direction.any():
        return
    pixels = result.direction.squeeze()
    pixels = np.moveaxis(pixels, 0, -1) if pixels.ndim == 3 and len(pixels) == 3 else pixels
    if pixels.shape[2:] not in ((), (3,)) or pixels.ndim < 2 or min(pixels.shape[:2]) < _SMALLEST_IMAGE:
        return
    from PIL import Image

    # A few entries are far larger than the rest, and would leave those grey.
    reach = np.quantile(np.abs(pixels), 0.995) or np.abs(pixels).max()
    image, png = Image.fromarray((127.5 * (1 + (pixels / reach).clip(-1, 1))).astype(np.uint8)), BytesIO()
    image.thumbnail((_LARGEST_IMAGE, _LARGEST_IMAGE))
    image.save(png, "PNG")
    finite = next((each.name for each in result.steepest if math.isfinite(each.slope)), "the steepest sample")
    caption = f"The change of {finite} that moves the output most. Grey is no change."
    yield Picture("The steepest direction", png.getvalue(), caption)
