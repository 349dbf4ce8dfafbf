import numpy as np
import pytest
import torch

import lipcheck
from lipcheck import LipcheckError
from tests.implicit.swapping import Custom, chain, equilibria, randn, reopened, seeded, steepest_secant

DATA = randn(200, 4)


@pytest.mark.parametrize("steps", [300, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_collapsing_the_sample_mlp_loses_at_most_two_points(steps, samples, tmp_path):
    result = lipcheck.implicit(
        samples / "mlp.pt",
        layer="*",
        collapse=True,
        data=samples / "digits_train.npz",
        steps=steps,
        output=tmp_path / "new.pt",
    )
    held_out = np.load(samples / "digits.npz")
    x, y = torch.from_numpy(held_out["x"]), torch.from_numpy(held_out["y"])
    old, new = reopened(samples / "mlp.pt"), reopened(result.output)
    before, after = ((each(x).argmax(1) == y).float().mean() for each in (old, new))
    assert len(equilibria(new)) == 1 and after >= before - 0.02
    assert result.parameters[1] < result.parameters[0] / 2


def test_the_reported_drift_is_that_of_the_file_on_the_holdout(tmp_path):
    original, x = chain(), 2 * randn(30, 4)
    y = original(x).argmax(1)
    options = {"collapse": True, "data": DATA, "holdout": (x, y), "steps": 20}
    result = lipcheck.implicit(original, layer="*", output=tmp_path / "new.pt", **options)
    old, new = original(x), reopened(result.output)(x)
    assert (result.fitted_on, result.drift.samples, result.drift.accuracy_before) == (200, 30, 1)
    assert result.drift.change == pytest.approx(((new - old).norm() / old.norm()).item(), rel=1e-3)
    assert result.drift.accuracy_after == pytest.approx((new.argmax(1) == y).float().mean().item())


def test_a_limit_is_proved_for_the_stored_layer_and_the_fit_wins_back_accuracy(tmp_path):
    options = {"layer": "fc1", "limit": 0.5, "data": DATA, "output": tmp_path / "new.pt"}
    brief, result = (lipcheck.implicit(seeded(Custom), steps=steps, **options) for steps in (1, 60))
    assert (result.fitted_on, result.drift.samples) == (160, 40)
    assert result.drift.change < 0.8 * brief.drift.change
    stored = next(each for each in lipcheck.estimate(result.output).layers if each.name == "fc1")
    assert steepest_secant(equilibria(reopened(result.output))[0], 4) <= stored.upper <= 0.5


def test_a_fit_is_repeatable_and_leaves_the_global_generator_alone():
    original = chain()
    state = torch.get_rng_state()
    first, second = (lipcheck.implicit(original, layer="*", collapse=True, data=DATA, steps=5) for _ in "12")
    torch.testing.assert_close(first.module.state_dict(), second.module.state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_data_alone_is_only_compared_on():
    result = lipcheck.implicit(chain(), layer="*", data=DATA)
    assert result.fitted_on == 0 and result.drift.samples == 200 and result.drift.change < 1e-12
    assert "only compared" in result.notices[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"collapse": True}, "Add --data"),
        ({"limit": 0.01}, "above --limit.*Add --data"),
        ({"limit": float("nan")}, "finite number above 0"),
        ({"steps": 0}, "whole number"),
        ({"iterations": 10**9}, "from 1 to"),
        ({"collapse": True, "data": DATA[:3]}, "at least 5"),
        ({"collapse": True, "data": randn(9, 5)}, "shape"),
        ({"collapse": True, "data": DATA, "layer": "0"}, "two chosen layers in a row"),
        ({"layer": "fc"}, "No linear layer matches 'fc'. The candidates are 0, 2"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(LipcheckError, match=message):
        lipcheck.implicit(chain(), **{"layer": "*", **options})


def test_a_run_is_not_collapsed_across_a_skip():
    with pytest.raises(LipcheckError, match="each feeding only the next"):
        lipcheck.implicit(seeded(Custom), layer="fc*", collapse=True, data=DATA)


def test_a_limit_that_leaves_a_constant_is_refused(tmp_path):
    with pytest.raises(LipcheckError, match="more than a constant"):
        lipcheck.implicit(chain(), layer="0", limit=1e-6, data=DATA, steps=2, output=tmp_path / "new.pt")
    assert not list(tmp_path.iterdir())


def test_without_samples_there_is_no_drift():
    assert lipcheck.implicit(chain(), layer="0").drift is None
