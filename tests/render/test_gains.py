import math
from dataclasses import replace

import pytest

from lipcheck.render import render
from lipcheck.render.report import report_document
from lipcheck.report import Gains, OutputRanges
from tests.reports import report


def gains_between(lows, highs):
    sizes = (tuple(max(-lo, hi) for lo, hi in zip(lows, highs, strict=True)),)
    return Gains(lower=((0.0,) * len(lows),), upper=sizes, min=(lows,), max=(highs,))


def rendered(gains, format, **fields):
    return render([report_document(report(gains=gains, **fields))], format)


@pytest.mark.parametrize("format", ["text", "markdown", "html", "junit"])
def test_every_format_rounds_signed_ends_outward(format):
    gains = gains_between((-1.23411, -math.inf), (7.654321, 0.0))
    outputs = OutputRanges(min=(-0.555551,), max=(0.333331,))
    text = rendered(gains, format, outputs=outputs, options={"input_names": ["speed", "gap"]})
    assert ("-1.235" in text or "-1.2342" in text) and ("7.655" in text or "7.6544" in text)
    assert all(each in text for each in ("-inf", "-0.55556", "0.33334", "speed"))


def test_an_observed_size_does_not_read_as_a_proved_end():
    text = rendered(replace(gains_between((-3.0,), (2.0,)), lower=((1.5,),)), "text")
    assert "at least -3 y[0] size seen 1.5" in " ".join(text.split())


def test_a_page_colours_each_gain_by_its_size_and_sign():
    page = rendered(gains_between((-1.0, 2.0), (0.0, 4.0)), "html")
    assert all(f'heat" style="--level:{level}%">' in page for level in (30.0, 60.0))
    assert 'falling" style="--level:15.0%">' in page


def test_a_wide_table_keeps_the_steepest_inputs():
    text = rendered(gains_between((0.0,) * 100, tuple(map(float, range(100)))), "text")
    assert "x[99]" in text and "x[0]" not in text and "24 of 100 inputs" in text


def test_long_names_cut_no_figure():
    names = [f"months_since_delinquency_{place}" for place in range(6)]
    text = rendered(gains_between((-1.234e-7,) * 6, (1.0,) * 6), "text", options={"input_names": names})
    assert all(name in text for name in names) and text.count("e-7") == 6
