"""A failed gate prints whole commands, and running them as printed ends in a gate that passes."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn


def printed(outcome):
    return [line.strip() for line in outcome.out.splitlines() if line.startswith("  lipcheck ")]


def followed(cli, line):
    """Every command that was run, up to the gate that passed."""
    ran, outcome = [], cli(line)
    assert outcome.code == 1
    while outcome.code:
        assert outcome.code == 1 and printed(outcome) and len(ran) < 8, outcome
        for each in printed(outcome):
            outcome = cli(each.removeprefix("lipcheck "))
            ran.append(shlex.split(each)[1:])
            assert outcome.code != 2, outcome.err
    assert ran[-1][0] in ("check", "verify")
    return ran


@pytest.mark.parametrize(
    ("limits", "commands"),
    [
        ("--max-bound 2 --output-scale 2 --norm inf", ["normalize", "check"]),
        ("--max-layer 0=1.5 --max-layer 2=2.5", ["normalize", "check"] * 2),
        ("--max-module 2=1 --max-bound 100 --input-scale 1,2", ["normalize", "check"]),
        ("--max-bound 5.999999", ["check"]),
        ("--max-bound 2 --input-range 0,inf", ["normalize", "check"]),
        ("--max-bound 0.01 --input-range [0,-5],[1,5]", ["normalize", "check"]),
    ],
)
def test_each_kind_of_limit(cli, save_chain, limits, commands):
    save_chain("my model.pt")
    ran = followed(cli, f"check 'my model.pt' {limits}")
    assert [words[0] for words in ran] == commands
    assert all(word in ran[-1] for word in limits.split())


def test_a_model_s_own_entry_in_a_config_goes_with_its_new_file(cli, save_chain):
    """The limit holds on the region alone, where the steeper neuron is off."""
    save_chain(first=(9.0, 1.0), second=(9.0, 2.0))
    save_chain("other.pt")
    Path("lipcheck.yaml").write_text(
        "max_layer: 0.1\nin_place: true\nsteps: 20\nmodels:\n  - other.pt\n  - model: m.pt\n"
        "    max_layer: null\n    max_bound: 1.9\n    input_range: {lo: [-2, 0], hi: [-1, 1]}\n"
    )
    original = Path("m.pt").read_bytes()
    assert "model: m.finetuned.pt and tight: true" in " ".join(cli("check m.pt").out.split())
    assert [words[0] for words in followed(cli, "check m.pt")] == ["finetune", "check"]
    assert Path("m.pt").read_bytes() == original


@pytest.mark.slow
def test_a_closer_proof_is_tried_before_the_model_is_changed(cli, save_chain):
    torch.manual_seed(0)
    torch.save(nn.Sequential(*[each for _ in range(4) for each in (nn.Linear(8, 8), nn.ReLU())]), "m.pt")
    loose, tight = (cli(f"estimate m.pt {f} --format json").json["network"]["upper"] for f in ("", "--tight"))
    assert tight < 0.98 * loose
    assert [words[0] for words in followed(cli, f"check m.pt --max-bound {1.005 * tight}")] == ["check"]


def test_growth_is_accepted_by_a_new_baseline(cli, save_chain):
    save_chain()
    cli("estimate m.pt -o b.json")
    save_chain(second=(4.0, 1.0))
    assert "--update-baseline" in followed(cli, "check m.pt --baseline b.json")[-1]
    assert cli("check m.pt --baseline b.json").code == 0


@pytest.mark.parametrize("change", ["weights", "layers", "options"])
def test_a_certificate_that_does_not_fit(cli, save_chain, change):
    model = save_chain()
    cli(f"estimate m.pt --certificate c.npz {'--output-scale 9' * (change == 'options')}")
    saved = Path("c.npz").read_bytes()
    if change == "weights":
        save_chain(second=(4.0, 1.0))
    elif change == "layers":
        torch.save(model.extend([nn.Tanh(), nn.Linear(2, 30), nn.ReLU(), nn.Linear(30, 900)]), "m.pt")
    assert ("is stale" in cli("verify m.pt --certificate c.npz").out) == (change != "options")
    followed(cli, "verify m.pt --certificate c.npz")
    assert (Path("c.npz").read_bytes() == saved) == (change == "options")


def test_a_remedy_prints_the_gate_for_its_result(cli, save_chain):
    save_chain()
    np.savez("scale.npz", np.array([2.0, 2.0]))
    Path("lipcheck.yaml").write_text("model: m.pt\nmax_bound: 1\noutput_scale: scale.npz\n")
    (line,) = printed(cli("normalize --target 1"))
    assert "m.normalized.pt" in line and cli(line.removeprefix("lipcheck ")).code == 0


@pytest.mark.parametrize("format", ["json", "markdown", "html", "junit"])
def test_every_format_has_the_command(cli, save_chain, format):
    save_chain()
    assert (
        "lipcheck check m.normalized.pt --max-bound 1 --tight"
        in cli(f"check m.pt --max-bound 1 --format {format}").out
    )


def test_a_gate_that_passes_gives_no_advice(cli, save_chain):
    torch.manual_seed(0)
    torch.save(nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 9), nn.Tanh()), "m.pt")
    code, out, err = cli("check m.pt --max-layer 99 --gap 1e-9 --timeout 0.2 --input-range -1,1")
    assert code == 0 and "gap was not reached" in err
    assert "--timeout" not in out + err and "lipcheck check m.pt" not in out


def test_kernels_in_a_file_of_weights(cli):
    """Under reflection this kernel has a norm of 2, and under zero padding of 1."""
    weight = torch.zeros(1, 1, 3, 3)
    weight[0, 0, 0, 0] = 1
    torch.save({"conv.weight": weight}, "w.pt")
    assert cli("check w.pt --max-layer 3.1").code == 0
    asked = cli("check w.pt --max-layer 1.5")
    assert asked.code == 2 and "--padding" in asked.err
    assert "--padding" in followed(cli, "check w.pt --max-layer 0.5")[0]
    assert cli("init w.pt").code == cli("check").code == 0
