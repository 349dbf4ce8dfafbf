"""An error that the input can cause is a branch, if the model has a handler for it."""

from contextlib import contextmanager, nullcontext, suppress

import pytest
import torch
from torch import distributions as D
from torch.nn import functional as F

from tests.models import Lambda
from tests.pytorch.recording import network_of

CHECKS = {
    "argument": lambda x: D.Normal(x, x + 50),
    "sample": lambda x: D.Exponential(1.0).log_prob(x + 50),
    "cholesky": lambda x: torch.linalg.cholesky(torch.diag_embed(x + 50)),
    "assertion": lambda x: torch._assert_async((x > -50).all()),
    "operator": lambda x: F.binary_cross_entropy(x / 100 + 0.5, torch.ones_like(x)),
    "index": lambda x: torch.ones(2)[(x / 20).long()],
}
"""Each fails at -60, and at no usual sample."""


def by_message(x, check):
    try:
        check(x)
    except Exception as error:
        if len(str(error)) < 30:
            raise
        return 100 * x
    return x


def on_a_later_turn(x, check):
    for shift in (100, 0):
        try:
            [check(x + shift) for _ in range(1)]
        except ValueError:
            if shift:
                raise
            return 100 * x
    return x


def by_finally(x, check):
    gain = 100
    try:
        with torch.no_grad():
            check(x)
        gain = 1
    finally:
        return gain * x  # noqa: B012


def by_suppress(x, check):
    with torch.no_grad(), suppress(ValueError):
        check(x)
        return x
    return 100 * x


@contextmanager
def forgiving():
    try:
        yield
    except ValueError as error:
        if "scale" not in str(error):
            raise


def by_a_manager(x, check):
    with forgiving():
        check(x)
        return x
    return 100 * x


@pytest.mark.parametrize(
    ("policy", "name"),
    [
        *((by_message, name) for name in CHECKS),
        *((policy, "argument") for policy in (on_a_later_turn, by_finally, by_suppress, by_a_manager)),
    ],
)
def test_a_check_under_a_handler_is_a_branch(policy, name):
    model = Lambda(lambda x: policy(x, CHECKS[name]))
    assert [model(torch.full((1, 2), x))[0, 0] / x for x in (1.0, -60.0)] == [1, 100]
    network = network_of(model, (1, 2))
    assert network.status == "unsupported" and "may catch the error" in network.reasons[0]


@torch.no_grad()
def careful(x):
    try:
        y = x.tanh()
        D.Normal(torch.zeros(1), 1.0)
    except RuntimeError:
        y = x
    else:
        D.Normal(x, 1.0)
    with torch.no_grad(), nullcontext(), torch.autocast("cpu", enabled=False):
        return torch.cat([D.Normal(each, 1.0).mean for each in y.split(1, 1)], 1)


def test_handlers_that_no_such_error_reaches_are_fine():
    with suppress(KeyError):
        assert network_of(Lambda(careful), (1, 2)).upper < 1.5
