import shutil
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("upper_only")


def verdicts(outcome):
    return outcome.code, {check["name"]: check["verdict"] for check in outcome.json["checks"]}


@pytest.mark.parametrize("command", ["estimate", "check --max-bound 7"])
def test_a_saved_proof_is_replayed(command, cli, save_chain):
    save_chain()
    found = cli(f"{command} m.pt --certificate c.npz --format json").json["network"]["upper"]
    replayed = cli("verify m.pt --certificate c.npz --format json")
    assert verdicts(replayed) == (0, {"certificate": "pass"})
    assert (replayed.json["network"]["upper"], replayed.json["network"]["lower"]) == (found, None)
    limited = cli("verify m.pt --certificate c.npz --max-bound 5 --format json")
    assert verdicts(limited) == (1, {"certificate": "pass", "max-bound": "unproved"})


def test_the_proof_of_normalize_is_about_the_new_model(cli, save_chain):
    save_chain()
    assert cli("normalize m.pt --target 2 --output-scale 2 -o n.pt --certificate c.npz").code == 0
    assert cli("verify n.pt --output-scale 2 --certificate c.npz --max-bound 2").code == 0
    assert cli("check n.pt --max-bound 3.9").code == 1
    other = cli("verify m.pt --output-scale 2 --certificate c.npz")
    assert other.code == 1 and "is stale" in " ".join(other.out.split())


def test_the_options_say_what_is_proved_and_a_failure_names_them(cli, save_chain):
    save_chain()
    cli("estimate m.pt --output-scale 10 --certificate c.npz")
    outcome = cli("verify m.pt --certificate c.npz --format json")
    assert outcome.code == 1 and "--output-scale (10.0, now none)" in outcome.json["checks"][0]["advice"]


def test_no_claim_is_no_pass(cli, save_chain):
    save_chain()
    cli("estimate m.pt --certificate c.npz")
    np.savez("c.npz", **dict(np.load("c.npz")) | {"upper": np.inf, "log10_upper": np.inf})
    assert cli("verify m.pt --certificate c.npz").code == 1


def test_only_verify_takes_the_certificate_from_a_config(cli, save_chain):
    save_chain()
    Path("lipcheck.yaml").write_text("model: m.pt\nmax_bound: 7\ntight: true\ncertificate: c.npz\n")
    assert cli("check").code == 0 and not Path("c.npz").exists()
    assert cli("check --certificate c.npz").code == 0
    outcome = cli("verify")
    assert (outcome.code, outcome.err) == (0, "") and "max-bound" in outcome.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify m.pt", "needs --certificate"),
        ("verify m.pt --certificate m.pt", "no certificate"),
        ("verify m.pt --certificate x.npz -o x.npz", "would be overwritten"),
        ("estimate m.pt --certificate m.pt", "would be overwritten"),
        ("estimate m.pt --around x.npz --within 1 --certificate x.npz", "would be overwritten"),
        ("estimate m.pt --certificate c.npz --witness c.npz", "Two outputs"),
        ("normalize m.pt --target 1 --certificate c.npz --dry-run", "writes nothing"),
    ],
)
def test_nothing_is_lost_to_a_slip(line, message, cli, save_chain):
    save_chain()
    shutil.copy("m.pt", "x.npz")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = cli(line)
    assert outcome.code == 2 and message in outcome.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
