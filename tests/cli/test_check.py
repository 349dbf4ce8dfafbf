import html
import json
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import lipcheck

ROOT = Path(__file__).parents[2]


def verdicts(outcome):
    return outcome.code, [check["verdict"] for check in outcome.json["checks"]]


def test_each_verdict_and_its_exit_code(cli, save_chain):
    save_chain()
    assert verdicts(cli("check m.pt --max-bound 6.01 --format json")) == (0, ["pass"])
    assert verdicts(cli("check m.pt --max-bound 5.9 --format json")) == (1, ["violated"])
    assert verdicts(cli("check m.pt --max-layer 9 --max-layer 2=2.5 --format json")) == (
        1,
        ["pass", "violated"],
    )


def test_a_true_limit_that_the_proof_does_not_reach(cli):
    """tanh(x + 9) + tanh(x - 9) has slope 1: its halves are never steep together. No proof sees that."""
    model = nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1, bias=False))
    state = {"0.weight": [[1.0], [1.0]], "0.bias": [9.0, -9.0], "2.weight": [[1.0, 1.0]]}
    model.load_state_dict({key: torch.tensor(value) for key, value in state.items()})
    torch.save(model, "m.pt")
    outcome = cli("check m.pt --max-bound 1.5")
    assert outcome.code == 1
    assert "FAILED: 1 unproved" in outcome.out
    assert "--tight" in outcome.out


def test_weights_alone_pass_only_layer_limits(cli, save_chain):
    torch.save(save_chain().state_dict(), "w.pt")
    assert verdicts(cli("check w.pt --max-bound 1e30 --format json")) == (1, ["unproved"])
    assert verdicts(cli("check w.pt --max-bound 7 --arch chain --format json")) == (0, ["pass"])
    outcome = cli("check w.pt --max-layer 4")
    assert outcome.code == 0
    assert "assumes a chain" in outcome.out
    assert "nothing of the network" in outcome.err


def test_an_unbounded_model_does_not_pass(cli):
    torch.save(nn.Sequential(nn.Linear(2, 2), nn.GLU()), "m.pt")
    assert verdicts(cli("check m.pt --max-bound 1e300 --format json")) == (1, ["unproved"])
    assert verdicts(cli("check m.pt --max-bound 1e300 --input-range -1,1 --format json")) == (0, ["pass"])


def test_an_orthogonal_layer_at_its_limit():
    model = nn.Linear(64, 64)
    nn.init.orthogonal_(model.weight, generator=torch.Generator().manual_seed(0))
    strict = lipcheck.check(model, max_bound=1.0, max_layer=1.0)
    assert not strict
    assert all("--tolerance 1e-06" in check.advice for check in strict.checks)
    assert lipcheck.check(model, max_bound=1.0, max_layer=1.0, tolerance=1e-6).passed


def test_a_limit_between_the_bounds_gets_a_finer_proof():
    model = nn.Conv2d(2, 2, 3, padding=1)
    nn.init.normal_(model.weight, generator=torch.Generator().manual_seed(0))
    jacobian = torch.autograd.functional.jacobian(model.double(), torch.zeros(1, 2, 12, 12).double())
    truth = float(torch.linalg.matrix_norm(jacobian.reshape(288, 288), 2))
    assert lipcheck.check(model, input_shape=(1, 2, 12, 12), max_layer=truth * (1 + 1e-7))
    assert not lipcheck.check(model, input_shape=(1, 2, 12, 12), max_layer=truth * (1 - 1e-7))


def test_the_life_of_a_baseline(cli, save_chain):
    save_chain()
    Path("lipcheck.yaml").write_text("model: m.pt\nmax_layer: 5\nbaseline: b.json\n")
    missing = cli("check")
    assert missing.code == 2
    assert "lipcheck.yaml:3: Cannot read the baseline" in missing.err
    assert cli("check --update-baseline").code == 0
    assert cli("check --max-growth 0").code == 0

    save_chain(second=(4.5, 1.0))
    grown = cli("check")
    assert grown.code == 1
    assert [line.split()[0] for line in grown.out.splitlines() if "+50.00%" in line] == ["(network)", "2"]
    assert "another norm" in cli("check --norm inf").err

    stored = Path("b.json").read_text()
    assert cli("check --update-baseline --max-bound 1").code == 1
    assert Path("b.json").read_text() == stored
    assert cli("check --update-baseline").code == cli("check").code == 0


@pytest.mark.parametrize("flags", ["--baseline m.pt --update-baseline", "--max-bound 9 -o m.pt"])
def test_the_model_is_never_overwritten(cli, save_chain, flags):
    save_chain()
    stored = Path("m.pt").read_bytes()
    assert cli(f"check m.pt {flags}").code == 2
    assert Path("m.pt").read_bytes() == stored


def test_a_glob_that_matches_nothing_is_placed(cli, save_chain):
    save_chain()
    Path("lipcheck.yaml").write_text("model: m.pt\nmax_layer:\n  0: 9\n  conv*: 9\n")
    code, out, err = cli("check")
    assert (code, out) == (2, "")
    assert "lipcheck.yaml:4: The glob `conv*` matches no" in err


def test_one_of_several_models_fails_the_gate(cli, save_chain):
    save_chain("a.pt", second=(9.0, 1.0))
    save_chain("b.pt")
    Path("lipcheck.yaml").write_text("max_bound: 7\nformat: json\nmodels: [a.pt, b.pt]\n")
    outcome = cli("check")
    assert outcome.code == 1
    assert [each["checks"][0]["verdict"] for each in outcome.json["reports"]] == ["violated", "pass"]
    assert verdicts(cli("check b.pt")) == (0, ["pass"])


def test_init_writes_a_config_that_passes_until_the_model_grows(cli, save_chain):
    save_chain("my: model.pt")
    Path("ci").mkdir()
    init = "init 'my: model.pt' --input-shape 1,2 --input-range -1,1 -o ci/gate.yaml --format json"
    written = cli(init).json
    assert (written["max_bound"], written["max_layer"]) == pytest.approx((6.6, 3.3), abs=0.011)
    assert cli("check --config ci/gate.yaml").code == 0
    save_chain("my: model.pt", first=(2.3, 1.0))
    assert cli("check --config ci/gate.yaml").code == 1
    assert "already exists" in cli(init).err


def test_init_limits_only_the_layers_of_bare_weights(cli, save_chain):
    torch.save(save_chain().state_dict(), "w.pt")
    assert "max_bound" not in cli("init w.pt --format json").json
    assert cli("check").code == 0


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
@pytest.mark.slow
def test_the_example_configs_pass(cli, config):
    assert cli(f"check --config {config}").code == 0


def test_a_stored_config_and_baseline_still_open(cli, save_chain):
    for name in ("lipcheck.yaml", "baseline.json"):
        shutil.copy(ROOT / "tests/fixtures/stored/gate" / name, name)
    save_chain()
    outcome = cli("check")
    assert verdicts(outcome) == (0, ["pass"] * 4)
    stored = json.loads(Path("baseline.json").read_text())
    assert outcome.json["checks"][1]["limit"] == pytest.approx(1.1 * stored["network"]["upper"])


def test_the_log_says_why_a_gate_failed_when_the_report_goes_elsewhere(cli, save_chain):
    save_chain()
    code, out, err = cli("check m.pt --max-bound 5 --max-layer 1 -o report.xml")
    assert (code, out) == (1, "")
    assert "max-bound violated: limit 5" in err
    assert "2 more" in err
    assert cli("check m.pt --max-bound 7 -o report.xml") == (0, "", "")


def test_a_candidate_beside_the_config_s_model_meets_its_baseline_too(cli, save_chain):
    save_chain()
    save_chain("candidate.pt", second=(4.0, 1.0))
    Path("lipcheck.yaml").write_text("model: m.pt\nmax_bound: 100\nbaseline: b.json\n")
    assert cli("check --update-baseline").code == 0
    assert verdicts(cli("check candidate.pt --format json")) == (1, ["pass", "violated"])


@pytest.mark.parametrize("format", ["text", "json", "markdown", "html", "junit"])
def test_a_name_from_a_file_stays_text(cli, format):
    name = "<script>[bold]a|b"
    torch.save(nn.Sequential(OrderedDict({name: nn.Linear(2, 2)})), "m.pt")
    code, out, _ = cli(f"check m.pt --max-layer 0 --format {format}")
    assert code == 1
    is_markup = format in ("markdown", "html", "junit")
    assert ("<script>" in out) is not is_markup
    assert name in html.unescape(out.replace("\\", ""))


def test_a_kernel_that_spectral_norm_would_accept_fails_a_limit_of_one(cli):
    """Flattened, the kernel has norm 1. The convolution's is 2.763620 at 8x8, and 3 in the limit."""
    layer = nn.Conv2d(1, 1, 3, padding=1)
    nn.init.constant_(layer.weight, 1 / 3)
    torch.save(layer, "m.pt")
    torch.save(layer.state_dict(), "w.pt")
    (sized,) = cli("check m.pt --input-shape 1,1,8,8 --max-layer 1 --format json").json["checks"]
    (bare,) = cli("check w.pt --padding zeros --max-layer 1 --format json").json["checks"]
    assert (sized["verdict"], sized["upper"]) == ("violated", pytest.approx(2.763620))
    assert (bare["verdict"], bare["upper"]) == ("unproved", pytest.approx(3, rel=1e-3))


def test_a_published_denoiser_trained_to_one_fails_a_limit_of_one(cli, corpus):
    code, found = verdicts(cli(f"check {corpus / 'pnp_realsn_simplecnn.pth'} --max-layer 1 --format json"))
    assert (code, len(found)) == (1, 4)
    assert "pass" not in found
