import math

import pytest

from lipcheck.render import render
from lipcheck.render.report import report_document
from lipcheck.report import Gains
from tests.reports import report


def magnitudes(lower, upper):
    return Gains(lower=lower, upper=upper, min=tuple(tuple(-x for x in row) for row in upper), max=upper)


def rendered(gains, format):
    return render([report_document(report(gains=gains))], format)


@pytest.mark.parametrize("format", ["text", "markdown", "html", "junit"])
def test_every_format_rounds_gains_outward(format):
    text = rendered(magnitudes(((1.234567, 0.0),), ((7.654321, math.inf),)), format)
    assert "1.234" in text and "1.235" not in text and ("7.655" in text or "7.6544" in text)


def test_a_page_colours_each_gain_by_its_size():
    page = rendered(magnitudes(((0.0, 1.0),), ((2.0, 4.0),)), "html")
    assert all(f'--level:{level}%">' in page for level in (0.0, 15.0, 30.0, 60.0))


def test_a_wide_table_keeps_the_steepest_inputs():
    row = (tuple(map(float, range(100))),)
    text = rendered(magnitudes(row, row), "text")
    assert "x[99]" in text and "x[0]" not in text and "24 of 100 inputs" in text
