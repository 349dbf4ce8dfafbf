"""Names, and limits on slopes and outputs, up to the point where a model is needed."""

import math

import pytest

from lipcheck import SettingError, UsageError
from lipcheck.config.starter import starting_ranges
from lipcheck.gate import Limits
from lipcheck.gate.decisions import Judge
from lipcheck.gate.names import Names, read_names
from lipcheck.gate.requirements import on_entries
from lipcheck.options.settings import Settings
from lipcheck.report import Gains, OutputRanges
from lipcheck.requirements import Decision, Violation
from tests.reports import report

INF = math.inf
INPUTS, OUTPUTS = Names("input", 3, ["speed", "x[0]", "x0"]), Names("output", 2, ["brake", "steer"])


def entries(held=(), **given):
    limits = Limits.of(**given)
    return on_entries(limits.ranges, INPUTS, OUTPUTS, held, limits.tolerance)


def test_each_entry_that_matches_is_one_check_in_the_order_given():
    found = entries(
        slope_range={"steer/x*": (-1, 1), "*/x[0]": "0,inf"},
        decreasing="speed",
        output_range={"steer": (0, 0)},
    )
    assert [(each.name, *vars(each.requirement).values()) for each in found] == [
        ("slope-range steer/x[0]", 1, 1, -1, 1),
        ("slope-range steer/x0", 1, 2, -1, 1),
        ("slope-range brake/x[0]", 0, 1, 0, INF),
        ("slope-range steer/x[0]", 1, 1, 0, INF),
        ("decreasing brake/speed", 0, 0, -INF, 0),
        ("decreasing steer/speed", 1, 0, -INF, 0),
        ("output-range steer", 1, None, 0, 0),
    ]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"slope_range": {"brake/speed": (1, 0)}}, "is empty"),
        ({"slope_range": {"brake/speed": (INF, INF)}}, "is empty"),
        ({"slope_range": {"brake/speed": (0, math.nan)}}, "two numbers"),
        ({"slope_range": {"brake/speed": "nan,1"}}, "two numbers"),
        ({"slope_range": {"brake/speed": 1}}, "two numbers"),
        ({"slope_range": {"brake/speed": (-INF, INF)}}, "check nothing"),
        ({"slope_range": {"speed": (0, 1)}}, "OUTPUT/INPUT"),
        ({"slope_range": {"brake/sped": (0, 1)}}, "Did you mean `speed`"),
        ({"slope_range": (0, 1)}, "maps names to pairs"),
        ({"slope_range": {}, "increasing": []}, "No limit"),
        ({"output_range": {"BRAKE": (0, 1)}}, "Did you mean `brake`"),
        ({"output_range": {"z*": (0, 1)}}, "outputs are brake, steer"),
        ({"increasing": "brake"}, "matches no input"),
        ({"increasing": "/speed"}, "matches no output"),
        ({"increasing": "speed", "held": {0}}, "holds at one value"),
        ({"property": 3}, "path of a .vnnlib"),
    ],
)
def test_a_limit_that_makes_no_sense_is_refused(given, message):
    with pytest.raises(UsageError, match=message):
        entries(**given)


@pytest.mark.parametrize(
    "names", ["a,a", "a,,b", "debt/income", ["a,b"], "a*", ["a\n1"], "lo,hi", [], {"a"}, 3]
)
def test_names_that_could_mislead_are_refused(names):
    with pytest.raises(SettingError, match="--input-names"):
        read_names(names, "input")


def test_a_tolerance_moves_each_end_by_its_own_size():
    signed, ranged = entries(increasing="brake/speed", output_range={"brake": (-2, -1)}, tolerance=0.25)
    assert (signed.requirement.lo, signed.requirement.hi) == (0, INF) and ranged.limit == (-2, -1)
    assert -2.5 <= ranged.requirement.lo < -2.499 and -0.751 < ranged.requirement.hi <= -0.75


@pytest.mark.parametrize("ends", [(-0.1, 1), (0, 1.1), (math.nan, 1), (0, math.nan)])
def test_a_pass_needs_proved_ends_inside_the_limit(ends):
    (entry,), judge = entries(output_range={"brake": (0, 1)}), Judge(INPUTS, OUTPUTS, {})
    assert judge.entry(entry, Decision(verdict="pass", least=0, most=1)).verdict == "pass"
    assert judge.entry(entry, Decision(verdict="pass", least=ends[0], most=ends[1])).verdict == "unproved"


def test_a_long_input_keeps_the_entry_that_moves():
    first = (0.0,) * 1000
    violation = Violation(inputs=(first, (*first[:-1], 1.0)), outputs=((0.0, 0.0), (1.0, 2.0)), value=1.0)
    shown = Judge(Names("input", 1000), OUTPUTS, {}).shown(violation, [1])
    assert shown.inputs["999"] == (0, 1) and len(shown.inputs) + shown.inputs_left_out == 1000
    assert shown.inputs_left_out and shown.outputs == {"steer": (0, 2)}


def test_a_range_by_name_leaves_other_inputs_free():
    box = Settings.of(input_names="a1,a2,b", input_range={"a2": (-5, 5), "a*": "0,1"}).input_range
    assert (box.lo.tolist(), box.hi.tolist()) == ([0, -5, -INF], [1, 5, INF])


@pytest.mark.parametrize(
    ("ranges", "message"),
    [({"a*": (0, 1), "*1": (0, 2)}, "Two globs"), ({"a3": (0, 1)}, "no input"), ({"b": (1, 0)}, "empty")],
)
def test_a_range_by_name_is_never_guessed(ranges, message):
    with pytest.raises(SettingError, match=message):
        Settings.of(input_names="a1,a2,b", input_range=ranges)


def test_starting_limits_leave_room_and_keep_proved_signs():
    lows, highs = (0.01, -2.0, -1e-9, 0.0, -INF, 0.0, 0.0), (1.0, -0.0, 1.0, 0.0, INF, INF, 0.0)
    gains = Gains(lower=(highs,), upper=(highs,), min=(lows,), max=(highs,))
    outputs = OutputRanges(min=(1000.0,), max=(1000.5,))
    assert starting_ranges(report(gains=gains, outputs=outputs), 0.125, {6}) == {
        "slope_range": {
            "0/0": (0, 1.13),
            "0/1": (-2.25, 0),
            "0/2": (-0.13, 1.13),
            "0/3": (0, 0),
            "0/5": (0, INF),
        },
        "output_range": {"0": (999.937, 1000.563)},
    }
