"""The options that change the function, the region or the search, from flags to reports and baselines."""

import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.measurement import measure

DEFINING = [
    "--input-scale 1,2",
    "--output-scale s.npz",
    "--minus-identity 1",
    "--around x.npz --within 0.5",
]


@pytest.fixture
def files(cli, save_chain, upper_only):
    save_chain()
    np.savez("s.npz", scale=[2.0, 4.0])
    np.savez("x.npz", x=[[1.0, 1.0]])


@pytest.fixture
def efforts(monkeypatch):
    """The effort of each analysis. A change that a test sets is made to its findings."""
    seen, real = (
        type("Efforts", (list,), {"change": staticmethod(lambda findings: findings)})(),
        measure.analyse,
    )

    def analyse(problem, effort, **rest):
        seen.append(effort)
        return seen.change(real(problem, effort, **rest))

    monkeypatch.setattr(measure, "analyse", analyse)
    return seen


@pytest.mark.parametrize("flags", DEFINING)
def test_a_baseline_must_match(flags, cli, files):
    cli("estimate m.pt -o plain.json")
    assert cli(f"check m.pt {flags} --baseline b.json --update-baseline").code == 0
    assert cli(f"check m.pt {flags} --baseline b.json").code == 0
    for line in (f"check m.pt {flags} --baseline plain.json", "check m.pt --baseline b.json"):
        outcome = cli(line)
        assert outcome.code == 2 and f"another {flags.split()[0]}" in outcome.err


def test_a_baseline_knows_its_sample(cli, files):
    cli("estimate m.pt --around x.npz --within 1 -o b.json")
    np.savez("x.npz", x=[[1.0, -9.0]])
    assert "another --around" in cli("check m.pt --around x.npz --within 1 --baseline b.json").err


@pytest.mark.parametrize("flags", [*DEFINING, "--gains --gap 0.5 --timeout 9"])
def test_init_keeps_the_option(flags, cli, files):
    Path("ci").mkdir()
    assert cli(f"init m.pt {flags} -o ci/lipcheck.yaml").code == 0
    gate = cli("check --config ci/lipcheck.yaml --format json")
    assert gate.code == 0
    expected = cli(f"estimate m.pt {flags} --format json").json["options"] | {"tolerance": 0}
    if "--gains" in flags:  # Frozen slopes also fix how many inputs and outputs there are.
        expected |= {"input_names": ["0", "1"], "output_names": ["0", "1"]}
    assert gate.json["options"] == expected


def test_the_search_gets_the_limit_unless_it_makes_a_baseline(cli, files, efforts):
    cli("check m.pt --max-bound 7 --baseline b.json --update-baseline")
    cli("check m.pt --max-bound 7 --baseline b.json --max-growth 0.1")
    assert [effort.limit for effort in efforts] == [None, pytest.approx(6.6, rel=1e-3)]


def test_a_near_miss_does_not_change_what_a_baseline_takes(cli, files, efforts):
    def looser_at_first(found):
        return replace(found, network=replace(found.network, upper=6.01 if efforts[-1].refine else 6.05))

    efforts.change = looser_at_first
    assert cli("check m.pt --max-bound 6.02 -o b.json").code == 0
    assert cli("check m.pt --baseline b.json --format json").json["baseline"]["upper"] == 6.05


def test_a_bound_that_depends_on_a_limit_is_no_baseline(cli, save_chain):
    save_chain()
    assert cli("check m.pt --tight --max-bound 1 -o b.json").code == 1
    assert "ended its search at its limit" in cli("check m.pt --tight --baseline b.json").err
    assert cli("check m.pt --tight --max-bound 9 -o b.json").code == 0
    assert cli("check m.pt --tight --baseline b.json").code == 0


def test_a_gap_that_is_not_reached_is_a_notice(cli, files, efforts):
    efforts.change = lambda found: replace(found, network=replace(found.network, gap_reached=False))
    outcome = cli("estimate m.pt --gap 0.01")
    assert outcome.code == 0 and "not within 1%" in outcome.out and "gap was not reached" in outcome.err


@pytest.mark.parametrize("command", ["estimate", "check --baseline b.json --update-baseline"])
def test_ctrl_c_reports_the_interval_so_far(command, cli, files, efforts):
    efforts.change = lambda found: replace(found, interrupted=True)
    outcome = cli(f"{command} m.pt --gap 0.01 --certificate c.npz --format json")
    assert outcome.code == 2 and "Interrupted" in outcome.err and outcome.json["network"]["upper"] >= 6
    assert Path("c.npz").exists() and not Path("b.json").exists()
    with pytest.raises(KeyboardInterrupt) as caught:
        lipcheck.estimate("m.pt", gap=0.01)
    assert caught.value.report.network.upper >= 6


def test_a_command_says_which_of_the_configs_units_it_leaves_out(cli, files):
    Path("lipcheck.yaml").write_text("model: m.pt\noutput_scale: [1, 2]\n")
    assert "does not use output_scale" in cli("implicit").err


def test_the_text_report_shows_the_shape_and_what_was_bounded(cli, files):
    text = " ".join(cli("estimate m.pt --minus-identity 0.5 --input-scale 2").out.split())
    assert "Input input: 1x2" in text and "for f(x) - 0.5 x, in the given units" in text


def test_junit_tells_two_checks_of_one_model_apart(cli, files):
    Path("lipcheck.yaml").write_text("max_bound: 9\nmodels: [m.pt, {model: m.pt, norm: inf}, m.pt]\n")
    cases = ElementTree.fromstring(cli("check --format junit").out).iter("testcase")
    assert len({(case.get("classname"), case.get("name")) for case in cases}) == 3


def test_help_is_grouped_by_purpose(cli):
    sections = dict(re.findall(r"(?m)^(\S[^\n]*):\n((?:  .*\n)+)", cli("check --help").out))
    assert "--max-module" in sections["Options"] and "--within R" in sections["Over which inputs"]


@pytest.mark.slow
def test_normalize_reports_the_slope_that_is_left():
    """The second layer is steep only in a unit that is almost never on, which a bound cannot know."""
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1))
    model[0].load_state_dict({"weight": torch.ones(2, 1), "bias": torch.tensor([0, -1e9])})
    model[2].weight.data = torch.tensor([[1.0, 1e4]])
    flattened = lipcheck.normalize(model, target=2)
    assert flattened.to_dict()["slope"] < 1e-3
    with pytest.raises(lipcheck.UsageError, match="finetune"):
        lipcheck.normalize(model, target=1, minus_identity=1)


def test_a_failed_gate_points_to_finetune(cli, files):
    assert "finetune" in cli("check m.pt --max-bound 2 --format json").json["checks"][0]["advice"]


def test_a_reading_goes_from_flags_to_configs_reports_and_baselines(cli):
    state = {"wte.weight": torch.eye(4), "conv.weight": torch.ones(4, 4, 3)}
    torch.save({"net": state, "ema": {key: 2 * each for key, each in state.items()}}, "w.pt")
    flags = {"weights": "net", "table": "wte", "side": "xW", "padding": "zeros"}
    assert cli(" ".join(["init w.pt --arch chain", *(f"--{k} {v}" for k, v in flags.items())])).code == 0
    made = cli("check --baseline b.json --update-baseline --format json")
    assert made.code == 0 and made.json["options"].items() >= (flags | {"table": ["wte"]}).items()
    assert cli("check --baseline b.json").code == 0
    for other in ("--weights ema", "--table w*e", "--side wx", "--padding circular"):
        assert f"another {other.split()[0]}" in cli(f"check --baseline b.json {other}").err
