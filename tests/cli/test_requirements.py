"""Limits on slopes and outputs, and properties, from flags and configs to reports, witnesses and proofs."""

import shlex
from dataclasses import replace
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import lipcheck
from lipcheck.measurement import demands, measure
from tests.models import Lambda, linear_of, random_mlp

NAMED = "m.pt --input-range 0,1 --input-names offset,heading --output-names brake,steer"
CONFIG = """
model: m.pt
input_names: [offset, heading]
output_names: [brake, steer]
input_range: {"*": [0, 1]}
output_range: {brake: [0, 1.01]}
slope_range: {steer/heading: [-.inf, 0]}
increasing: steer/offset
"""


def save_model(gain=2.0):
    """brake = |offset - heading|, and steer = gain (offset - heading)."""
    layers = linear_of([[1, -1], [-1, 1]]), nn.ReLU(), linear_of([[1, 1], [gain, -gain]])
    torch.save(nn.Sequential(*layers), "m.pt")


def save_property(name, unsafe, inputs=2):
    box = "".join(
        f"(declare-const X_{i} Real) (assert (>= X_{i} 0)) (assert (<= X_{i} 1))" for i in range(inputs)
    )
    Path(name).write_text(f"{box}(declare-const Y_0 Real) (declare-const Y_1 Real) (assert {unsafe})")


@pytest.fixture(autouse=True)
def files(cli):
    save_model()
    save_property("safe.vnnlib", "(>= Y_0 1.01)")
    save_property("unsafe.vnnlib", "(>= Y_0 0.9)")


def verdicts(outcome):
    return outcome.code, {check["name"]: check["verdict"] for check in outcome.json["checks"]}


def test_each_limit_has_its_verdict_and_the_first_violations_are_saved(cli):
    limits = "--increasing offset --output-range 'steer=-1,inf' --property safe.vnnlib"
    outcome = cli(f"check {NAMED} {limits} --witness w.npz --format json")
    assert verdicts(outcome) == (1, {
        "increasing brake/offset": "violated", "increasing steer/offset": "pass",
        "output-range steer": "violated", "property safe.vnnlib": "pass",
    })  # fmt: skip
    saved, (slope, _, output, _) = np.load("w.npz"), outcome.json["checks"]
    assert sorted(saved) == ["x", "x1", "x2"] and saved["x"].shape == (1, 2) and slope["limit"] == [0, "inf"]
    assert slope["counterexample"]["inputs"]["offset"] == [saved["x1"][0, 0], saved["x2"][0, 0]]
    assert output["counterexample"]["inputs"]["heading"] == [saved["x"][0, 1]]


@pytest.mark.parametrize("format", ["text", "markdown", "html", "junit"])
def test_every_format_shows_the_violation_and_keeps_names_as_text(format, cli):
    names = "--input-names '[bold]a,<b>&|b' --output-names '<script>,steer'"
    outcome = cli(
        f"check m.pt --input-range 0,1 {names} --output-range '<script>=0,0.5' --gains --format {format}"
    )
    text = " ".join(unescape(outcome.out).replace("\\", "").split())
    assert all(each in text for each in ("violated", "0 to 0.5", "[bold]a = ", "<b>&|b = ", "Retrain"))
    assert format == "text" or "<script>" not in outcome.out
    assert format != "junit" or len(ElementTree.fromstring(outcome.out).findall(".//failure")) == 1


def test_a_flag_adds_to_the_config_s_requirements_and_wins_on_its_own_entry(cli):
    Path("lipcheck.yaml").write_text(CONFIG.replace("1.01", "0.5"))
    code, found = verdicts(cli("check --output-range steer=-3,3 --increasing steer/o* --format json"))
    assert (code, found["output-range brake"], found["output-range steer"]) == (1, "violated", "pass")
    assert cli("check --output-range brake=0,2").code == 0


def test_a_config_about_another_model_keeps_its_requirements(cli):
    Path("lipcheck.yaml").write_text(CONFIG)
    save_model(-2.0)
    Path("m.pt").rename("other.pt")
    assert verdicts(cli("check other.pt --format json"))[1]["increasing steer/offset"] == "violated"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{NAMED} --slope-range steer/ofset=0,inf", "Did you mean `offset`"),
        (f"{NAMED} --slope-range steer/offset", "OUT/IN=LO,HI"),
        (f"{NAMED} --output-range brake=1,0", "is empty"),
        ("m.pt --input-names a,b,c --max-bound 9", "has 3 for the model's 2 input"),
        ("m.pt --increasing speed", "from 0 to 1"),
        ("m.pt --increasing 0 --any-size", "--any-size"),
        ("m.pt --increasing 0 --input-range [0,0],[0,1]", "holds at one value"),
        ("w.pt --increasing 0", "needs a graph"),
        ("m.pt --max-bound 9 --property wide.vnnlib", "has 3 inputs"),
        ("m.pt --property safe.vnnlib --property unsafe.vnnlib --witness unsafe.vnnlib", "overwritten"),
        ("m.pt --increasing 0 --witness data.npz", "overwritten"),
    ],
)
def test_bad_input_is_one_error_before_any_search(line, message, cli, monkeypatch):
    monkeypatch.setattr(measure, "analyse", None)
    monkeypatch.setattr(demands, "decide_requirements", None)
    torch.save({"fc.weight": torch.eye(2)}, "w.pt")
    np.savez("data.npz", x=np.zeros((1, 2)))
    save_property("wide.vnnlib", "(>= Y_0 1)", inputs=3)
    outcome = cli(f"check {line}")
    assert outcome.code == 2 and message in outcome.err and outcome.err.count("\n") == 1


def test_an_error_names_the_config_s_line(cli):
    Path("lipcheck.yaml").write_text(CONFIG.replace("steer/heading", "steer/headin"))
    assert "lipcheck.yaml:7: " in cli("check").err


def test_a_property_for_an_nnet_file_is_not_read_in_guessed_units(cli):
    header = "1,2,2,2,\n2,2,\n0,\n100,100,\n200,200,\n150,150,0,\n100,100,1,\n"
    Path("m.nnet").write_text(f"{header}1,0,\n0,1,\n0,\n0,\n")
    assert "--units" in cli("check m.nnet --property unsafe.vnnlib").err
    assert cli("check m.nnet --property unsafe.vnnlib --units normalized").code == 1


def test_an_earlier_witness_does_not_outlive_a_pass(cli):
    assert cli("check m.pt --property unsafe.vnnlib --witness w.npz").code == 1 and Path("w.npz").exists()
    assert cli(f"check {NAMED} --increasing offset --witness w.npz").code == 1
    assert sorted(np.load("w.npz")) == ["x1", "x2"]
    assert cli("check m.pt --property safe.vnnlib --witness w.npz").code == 0 and not Path("w.npz").exists()


@pytest.mark.parametrize("format", ["json", "text"])
def test_a_report_does_not_give_a_private_sample_away(format, cli):
    np.savez("x.npz", x=[[731.5, 846.5]])
    limits = "--increasing 0/0 --max-bound 1"
    outcome = cli(f"check m.pt --around x.npz --within 0.25 {limits} --witness w.npz --format {format}")
    assert outcome.code == 1 and int(np.load("w.npz")["x1"][0, 0]) == 731
    assert not any(start in outcome.out for start in ("731.", "846."))


def test_a_proof_replays_whatever_the_names_and_only_for_what_it_proves(cli):
    Path("lipcheck.yaml").write_text(CONFIG)
    save_property("also.vnnlib", "(>= Y_1 2.01)")
    assert cli("check --property safe.vnnlib --property also.vnnlib --certificate c.npz").code == 0
    assert cli("verify --property also.vnnlib --property safe.vnnlib --certificate c.npz").code == 0
    assert (
        cli(
            "verify m.pt --config /dev/null --input-range [0,0],[1,1] --increasing 1/0 --certificate c.npz"
        ).code
        == 0
    )
    for limit in ("--output-range brake=0,0.9", "--property unsafe.vnnlib", "--decreasing steer/offset"):
        assert cli(f"verify {limit} --certificate c.npz").code == 1
    save_model(-2.0)
    assert cli("verify --certificate c.npz").code == 1


def test_a_model_without_a_bound_has_a_proof_of_its_range_alone():
    model = Lambda(lambda x, layer: layer(x).square().sin().square(), linear_of([[1.0]])).eval()
    options = {"certificate": "c.npz", "output_range": {"0": (-0.1, 1.1)}}
    found = lipcheck.check(model, **options)
    assert found.passed and found.network.status == "unbounded"
    assert [check.name for check in lipcheck.verify(model, **options).checks if check.verdict == "pass"] == [
        "output-range 0"
    ]
    assert not lipcheck.verify(model, certificate="c.npz")
    assert not lipcheck.verify(model, max_bound=1e9, **options)


def test_an_open_requirement_gets_a_command_with_every_option(cli, monkeypatch):
    Path("lipcheck.yaml").write_text(CONFIG)
    real = demands.decide_requirements

    def undecided(*args, **kwargs):
        found = real(*args, **kwargs)
        return replace(found, decisions=[replace(each, verdict="unproved") for each in found.decisions])

    with monkeypatch.context() as patch:
        patch.setattr(demands, "decide_requirements", undecided)
        (line,) = cli("check --format json").json["next"]
    Path("lipcheck.yaml").unlink()
    code, found = verdicts(cli(f"{shlex.join(shlex.split(line)[1:])} --format json"))
    assert (code, len(found)) == (0, 3) and "--timeout" in line


def test_ctrl_c_reports_the_verdicts_so_far_and_keeps_earlier_files(cli, monkeypatch):
    cli("check m.pt --property unsafe.vnnlib --witness w.npz --certificate c.npz")
    before, real = {name: Path(name).read_bytes() for name in ("w.npz", "c.npz")}, demands.decide_requirements
    monkeypatch.setattr(
        demands, "decide_requirements", lambda *a, **k: replace(real(*a, **k), interrupted=True)
    )
    limits = "--increasing 1/0 --property safe.vnnlib"
    outcome = cli(f"check m.pt {limits} --witness w.npz --certificate c.npz --format json")
    assert verdicts(outcome) == (2, {"increasing 1/0": "pass", "property safe.vnnlib": "unproved"})
    assert all(Path(name).read_bytes() == content for name, content in before.items())


def test_a_baseline_is_not_written_past_a_broken_requirement_nor_bound_to_names(cli):
    renew = "--baseline b.json --update-baseline"
    assert cli(f"check {NAMED} --increasing offset {renew}").code == 1 and not Path("b.json").exists()
    assert cli(f"check {NAMED} {renew}").code == 0
    assert cli("check m.pt --input-range 0,1 --baseline b.json").code == 0


def test_init_freezes_today_s_behaviour(cli):
    model = random_mlp(3, 8, 2, activation=nn.Tanh)
    torch.save(model, "m.pt")
    region = "--input-names a,no,c --input-range '*=0,1' --input-range c=2,2"
    assert cli(f"init m.pt --gains {region}").code == 0 and cli("check").code == 0
    assert list(yaml.safe_load(Path("lipcheck.yaml").read_text())["slope_range"]) == [
        "0/a",
        "0/no",
        "1/a",
        "1/no",
    ]
    model[2].weight.data.neg_()  # No norm changes.
    torch.save(model, "m.pt")
    code, found = verdicts(cli("check --format json"))
    assert code == 1 and found["max-bound"] == "pass" and "violated" in found.values()


def test_a_radius_and_a_scale_may_be_fractions(cli):
    np.savez("d.npz", x=[[0.0, 1.0]], y=[0])
    assert cli("certify m.pt --data d.npz --radius 24/255 --format json").json["radius"] == 24 / 255
    assert cli("certify m.pt --data d.npz --radius 1/0").code == 2
    Path("lipcheck.yaml").write_text("model: m.pt\nradius: 1/8\noutput_scale: [1/4, 2]\n")
    assert cli("certify --data d.npz --format json").json["radius"] == 0.125
    options = cli("estimate --input-scale 1/255,3 --format json").json["options"]
    assert (options["input_scale"], options["output_scale"]) == ([1 / 255, 3], [0.25, 2])
