"""`profile` as a gate, and its reports."""

import base64
import io
import json
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binom
from torch import nn

import lipcheck
import lipcheck.ranks
from lipcheck import budget
from lipcheck.gate.observed import coverage_of
from lipcheck.progress import listen
from tests.models import Lambda, linear_of, random_mlp

STORED = Path(__file__).parents[1] / "fixtures/stored/profile"


@pytest.fixture(autouse=True)
def files(cli, save_chain):
    """The slopes of m.pt at the three samples are 6, 1 and 0."""
    save_chain()
    np.savez("d.npz", x=np.float32([[1, 1], [-1, 1], [-1, -1]]))


@pytest.mark.parametrize(("limit", "code", "verdict"), [(6, 0, "observed"), (5.99, 1, "violated")])
def test_max_slope(cli, limit, code, verdict):
    outcome = cli(f"profile m.pt --data d.npz --max-slope {limit} --format json")
    assert outcome.code == code
    assert outcome.json["slopes"] == pytest.approx([6, 1, 0])
    assert [(check["verdict"], check["sample"]) for check in outcome.json["checks"]] == [
        (verdict, "sample 0")
    ]
    suite = ElementTree.fromstring(cli(f"profile m.pt --data d.npz --max-slope {limit} --format junit").out)
    assert suite.get("failures") == str(code)


@pytest.mark.parametrize(
    "flags", ["--max-slope nan", "--max-slope -1", "--max-growth 0.1", "--update-baseline"]
)
def test_a_limit_that_means_nothing_is_refused(cli, flags):
    assert cli(f"profile m.pt --data d.npz {flags}").code == 2


def test_a_baseline_is_compared_sample_by_sample(cli, save_chain):
    """The steepest sample gets flatter, and a flat one steeper."""
    assert cli("profile m.pt --data d.npz --baseline b.json --update-baseline").code == 0
    assert (
        cli("profile m.pt --data d.npz --baseline b.json --max-growth 0 --format json").json["grew_most"]
        is None
    )
    save_chain("new.pt", second=(2.9, 1.5))
    outcome = cli("profile new.pt --data d.npz --baseline b.json --format json")
    (check,) = outcome.json["checks"]
    assert (outcome.code, check["violations"], check["sample"], outcome.json["grew_most"]) == (
        1,
        1,
        "sample 1",
        "2",
    )
    assert check["worst"] == pytest.approx(0.5)
    assert cli("profile new.pt --data d.npz --baseline b.json --max-growth 0.51").code == 0
    save_chain("awake.pt", first=(2.0, -1.0))
    assert "inf, at sample 2" in " ".join(cli("profile awake.pt --data d.npz --baseline b.json").out.split())


def test_a_slope_that_was_never_finite_does_not_pass_as_unchanged():
    model, x = Lambda(torch.sqrt), torch.tensor([[0.0], [1.0]])
    before = lipcheck.profile(model, data=x)
    assert before
    assert not before.passed
    assert not lipcheck.profile(model, data=x, baseline=before.to_dict())
    assert not lipcheck.profile(model, data=x, baseline="b.json", update_baseline=True)
    assert not Path("b.json").exists()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--data turned.npz", "other samples"),
        ("--data fewer.npz", "3 samples (now 2)"),
        ("--data d.npz --norm 1", "another norm"),
        ("--data d.npz --until 0", "another --until"),
        ("--data d.npz --output-scale 10", "another --output-scale"),
    ],
)
def test_a_baseline_of_something_else_is_refused(cli, flags, named):
    x = np.load("d.npz")["x"]
    np.savez("turned.npz", x=x[::-1]), np.savez("fewer.npz", x=x[:2])
    cli("profile m.pt --data d.npz -o b.json")
    outcome = cli(f"profile m.pt {flags} --baseline b.json")
    assert outcome.code == 2
    assert named in " ".join(outcome.err.split())


@pytest.mark.parametrize(
    "setting",
    [float, str, lambda k: {"gain": [k]}, lambda k: SimpleNamespace(gain=k), lambda k: np.full(2000, k)],
)
def test_a_baseline_with_other_values_in_the_examples_is_refused(setting):
    class Set(nn.Module):
        def forward(self, x, setting):
            return x.sin()

    def run(gain, **options):
        return lipcheck.profile(
            Set(), data="d.npz", example_inputs=(torch.randn(1, 2), setting(gain)), **options
        )

    run(5, baseline="b.json", update_baseline=True)
    assert run(5, baseline="b.json").passed
    with pytest.raises(lipcheck.SettingError, match="other values in example_inputs"):
        run(1, baseline="b.json")


def test_a_failure_is_recapped_with_its_name_once(cli):
    assert cli("profile m.pt --data d.npz --max-slope 1 -o r.json").err.count("max-slope") == 1


def test_the_same_samples_in_another_file_are_the_same_data(cli):
    Path("d.csv").write_text("a,b\n1,1\n-1,1\n-1,-1\n")
    cli("profile m.pt --data d.npz -o b.json")
    assert cli("profile m.pt --data d.csv --baseline b.json").code == 0


def test_profiles_and_proofs_never_stand_in_for_each_other(cli):
    cli("profile m.pt --data d.npz -o seen.json"), cli("estimate m.pt -o proved.json")
    kept = Path("seen.json").read_text(), Path("proved.json").read_text()
    for update in ("", "--update-baseline"):
        outcome = cli(f"check m.pt --baseline seen.json {update}")
        assert outcome.code == 2
        assert "proves no bound" in " ".join(outcome.err.split())
        assert cli(f"profile m.pt --data d.npz --baseline proved.json {update}").code == 2
    assert kept == (Path("seen.json").read_text(), Path("proved.json").read_text())
    for format in ("text", "markdown", "json", "junit"):
        said = cli(f"profile m.pt --data d.npz --max-slope 7 --format {format}").out
        assert not re.search(r"(?i)certified|proved|\bpass|upper|✅", said)


def test_a_config_serves_both_gates(cli):
    cli("estimate m.pt -o proved.json")
    Path("lipcheck.yaml").write_text(
        "model: m.pt\ndata: d.npz\nbaseline: proved.json\nmax_growth: 0.1\nmax_slope: 5\n"
    )
    assert cli("check").code == 0
    outcome = cli("profile --format json")
    assert (outcome.code, [check["name"] for check in outcome.json["checks"]]) == (1, ["max-slope"])
    shutil.copy("m.pt", "other.pt")
    assert cli("profile other.pt --data d.npz").code == 1


def test_a_stored_profile_is_still_a_baseline(cli, save_chain):
    shutil.copy(STORED / "schema_1.json", "b.json")
    assert cli("profile m.pt --data d.npz --baseline b.json --max-growth 0").code == 0
    save_chain(first=(2.0, 4.0), second=(3.0, 1.0))
    assert cli("profile m.pt --data d.npz --baseline b.json --format json").json["grew_most"] == "0"


@pytest.mark.parametrize("count", [1, 58, 59, 92, 93, 1000])
def test_coverage_is_the_deepest_order_statistic_with_that_confidence(count):
    slope = coverage_of(list(range(count, 0, -1))).slope
    rank = 0 if slope is None else count + 1 - slope
    assert binom.sf(rank - 1, count, 0.05) >= 0.95 > binom.sf(rank, count, 0.05)


def test_html_draws_the_steepest_direction_and_json_keeps_no_sample(cli):
    stripe = torch.zeros(3, 6, 8)
    stripe[0, 2] = 1
    torch.save(nn.Sequential(nn.Flatten(), linear_of(stripe.view(1, -1))), "eye.pt")
    np.savez("images.npz", x=np.full((2, 3, 6, 8), 0.123456))
    page = cli("profile eye.pt --data images.npz --format html").out
    png = base64.b64decode(re.search(r'src="data:image/png;base64,([^"]+)"', page)[1])
    assert (np.abs(np.array(Image.open(io.BytesIO(png))) - 127.5) > 100).tolist() == stripe.permute(
        1, 2, 0
    ).bool().tolist()
    assert page.count("<svg") == 2
    said = cli("profile eye.pt --data images.npz --format json").out
    assert "0.1234" not in said
    assert "direction" not in json.loads(said)


def test_markdown_of_a_deep_model_fits_a_comment(cli):
    torch.save(nn.Sequential(*(linear_of(torch.eye(2)) for _ in range(260))), "deep.pt")
    page = cli("profile deep.pt --data d.npz --format markdown").out
    assert len(page) < 20_000
    assert "60 more layers" in page


def test_a_useless_bound_points_to_profile(cli):
    """A softmax's outputs sum to 1, which its rule does not tell the next layer."""
    torch.save(
        nn.Sequential(linear_of(torch.eye(2)), nn.Softmax(1), linear_of([[1, 1 + 2**-22]])), "loose.pt"
    )
    for line in ("estimate loose.pt", "check loose.pt --max-bound 1e30"):
        assert cli(line).err.count("lipcheck profile") == 1
    assert "profile" not in cli("estimate m.pt").err


def test_ranks_share_the_batches(monkeypatch):
    monkeypatch.setattr(budget, "PROFILE_MOST_SAMPLES", 2)
    model, x, totals = random_mlp(4, 9, 3), torch.randn(8, 4), []
    alone = lipcheck.profile(model, data=x)

    class Said(Exception):
        pass

    def exchange(value):
        if isinstance(value, dict) and "samples" not in value:
            raise Said(value)
        return [value] * 2

    monkeypatch.setattr(lipcheck.ranks, "exchange", exchange)
    monkeypatch.setattr(lipcheck.ranks, "_place", lipcheck.ranks.ContextVar("place", default=(1, 2)))
    with listen(lambda task, done, total, _: totals.append(total)), pytest.raises(Said) as said:
        lipcheck.profile(model, data=x)
    (share,) = said.value.args
    assert set(totals) == {2}
    assert [slope for job in (1, 3) for slope in share[job][0].slopes] == [
        alone.slopes[row] for row in (2, 3, 6, 7)
    ]
    assert all(map(math.isfinite, alone.slopes))
