"""Policies that build an object of `torch.distributions`."""

import pytest
import torch  # noqa: F401
from torch import distributions as D

import lipcheck
from tests.models import Lambda, random_mlp
from tests.pytorch.recording import assert_read_exactly, network_of, slope_of


@pytest.mark.parametrize(
    "source",
    [
        "D.Normal(y, 1.0).mean",
        "D.Normal(y, y, validate_args=True).mode",
        "D.Independent(D.Normal(y, y.exp()), 1).log_prob(y.tanh())",
        "D.Categorical(logits=y).probs",
        "D.Categorical(logits=y).log_prob(torch.tensor([1]))",
        "D.Bernoulli(logits=y).log_prob(torch.ones_like(y))",
        "D.TransformedDistribution(D.Normal(y, 1.0), D.TanhTransform()).log_prob(torch.full_like(y, 0.3))",
        "D.MultivariateNormal(y, torch.eye(2).to(y)).mean",
        "D.MultivariateNormal(y, torch.diag_embed(y.exp())).mean",
        "D.MultivariateNormal(y, torch.tensor([[2, 1], [1, 3]]).to(y)).log_prob(torch.ones_like(y))",
        "D.Beta(y.exp() + 1, y.sigmoid() + 1).mean",
        "D.Beta(y.sigmoid() + 1, 2 - y.sigmoid()).log_prob(torch.full_like(y, 0.25))",
    ],
)
def test_checks_of_arguments_are_no_branch(source):
    module = Lambda(eval(f"lambda x, actor: (lambda y: {source})(actor(x))"), random_mlp(3, 4, 2))
    upper = network_of(module, (1, 3), input_range=(-4, 4)).upper
    assert upper is not None and D.Distribution._validate_args
    if "(y, y," not in source:  # That one raises on some inputs.
        assert_read_exactly(module, (1, 3))
        assert slope_of(module, (1, 3)) <= upper


def test_sampling_and_the_models_own_checks_stay_refused():
    for fn in (
        lambda x: D.Normal(x, 1.0).rsample(),
        lambda x: x if D.constraints.positive.check(x + 100).all() else 2 * x,
    ):
        assert network_of(Lambda(fn), (1, 3)).status == "unsupported"


def test_the_setting_comes_back_after_an_error():
    def policy(x):
        D.Distribution.set_default_validate_args(False)
        return D.Normal(x, -1.0, validate_args=True).mean

    with pytest.raises(lipcheck.LipcheckError, match="Expected parameter scale"):
        network_of(Lambda(policy), (1, 3))
    assert D.Distribution._validate_args
