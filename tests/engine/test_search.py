"""How the search ends, and what a user is told."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from lipcheck import budget, deadline, progress
from lipcheck.errors import Interrupted
from lipcheck.search.effort import Effort
from lipcheck.search.searches import proposer_for
from tests.engine.growing import bound_from, grown, problem_of, replayed
from tests.engine.oracle import jacobians
from tests.models import Lambda, random_mlp
from tests.network.test_sharing import LIPCHECK, free_port, run_ranks
from tests.second_device import second_device

MODEL = random_mlp(3, 8, 8, 2)
OPTIONS = {"input_shape": (1, 3), "input_range": (-2, 2)}


def problem():
    return problem_of(MODEL, (1, 3), (-2, 2))


def splits(proposer):
    return len(proposer.answers[""].get("parent", ()))


@pytest.fixture(scope="module")
def closed():
    return grown(problem(), gap=0.01)


@pytest.mark.parametrize("cap", [("TREE_WORK", 2e8), ("TREE_BYTES", 2000)])
def test_a_spent_budget_leaves_a_true_interval_that_repeats(cap, closed, monkeypatch):
    monkeypatch.setattr(budget, *cap)
    upper, proposer = grown(problem(), gap=0.01)
    assert upper > closed[0] and upper == grown(problem(), gap=0.01)[0] == replayed(
        problem(), proposer.answers[""]
    )


def test_a_timeout_takes_the_place_of_the_count(closed, monkeypatch):
    monkeypatch.setattr(budget, "TREE_WORK", 1)
    assert grown(problem(), gap=0.01)[0] > closed[0]
    with deadline.within(1e6):
        assert grown(problem(), gap=0.01)[0] == closed[0]


def test_a_gate_stops_once_it_is_decided(closed):
    upper, proposer = grown(problem(), tight=True, limit=1.3 * closed[0])
    assert upper <= 1.3 * closed[0] and splits(proposer) < splits(closed[1])
    upper, proposer = grown(problem(), tight=True, limit=0.98 * closed[0])
    assert upper is None and proposer.is_violated


def test_ctrl_c_keeps_the_interval_so_far(closed):
    details = []

    def impatient(task, done, total, detail):
        if task == "Branching":
            details.append(detail)
            if len(details) == 4:
                raise KeyboardInterrupt

    with progress.listen(impatient), pytest.raises(Interrupted) as caught:
        lipcheck.estimate(MODEL, gap=1e-6, **OPTIONS)
    network = caught.value.report.network
    assert network.lower < closed[0] < network.upper and not network.gap_reached
    assert [float(end) for end in details[-1].split(" to ")] == pytest.approx(
        [network.lower, network.upper], rel=1e-3
    )


def test_a_node_without_a_rule_is_named():
    flow = lipcheck.nn.NeuralODE(nn.Linear(4, 4))
    report = lipcheck.estimate(nn.Sequential(nn.Linear(3, 4), flow), gap=0.01, gains=True, **OPTIONS)
    assert any("no branching" in notice and "'1" in notice for notice in report.notices)
    assert (np.array(report.gains.lower) > 0).all() and (
        np.array(report.gains.upper) >= report.gains.lower
    ).all()


@pytest.mark.parametrize(("widths", "limits"), [((2, 5, 4, 3), (-1, 1)), ((1, 6, 4, 2), None)])
def test_gains_close_on_the_enumerated_ones(widths, limits):
    model, options = (
        random_mlp(*widths),
        {"input_shape": (1, widths[0]), "input_range": limits, "gains": True},
    )
    exact = np.abs(jacobians(model, *(limits or ()))).max(0)
    plain, refined = (lipcheck.estimate(model, gap=gap, **options).gains for gap in (None, 0.01))
    assert (plain.lower <= exact).all() and (exact <= refined.upper).all()
    assert (np.array(refined.upper) <= np.minimum(plain.upper, 1.01 * np.array(refined.lower))).all()


def test_a_kink_does_not_inflate_an_observed_gain():
    """At 0, where the range ends, autograd gives relu(x) - x a slope of 1."""
    gains = lipcheck.estimate(
        Lambda(lambda x: x.relu() - x), input_shape=(1, 1), input_range=(0, 1), gains=True
    ).gains
    assert gains.lower == ((0.0,),)


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "inputs"), [(nn.LeakyReLU, 3), (nn.Tanh, 40)])
def test_the_tree_grows_on_another_device(activation, inputs, monkeypatch):
    monkeypatch.setattr(budget, "TREE_WORK", 2e8)
    there = problem_of(random_mlp(inputs, 24, 2, activation=activation), (1, inputs), (-1, 1), radius=1.0)
    with second_device() as device:
        proposer = proposer_for(Effort(device=device, gap=0.01, observe=False))
        upper = bound_from(there, proposer.choices)
    assert upper == pytest.approx(replayed(there, proposer.answers[""]))


@pytest.mark.slow
def test_ranks_agree_on_when_a_timeout_ends_the_search(tmp_path):
    torch.save(random_mlp(8, 48, 48, 2), path := tmp_path / "model.pt")
    options = [str(path), "--input-range=-2,2", f"--certificate={tmp_path / 'c.npz'}"]
    command = ["estimate", *options, "--gap=0.001", "--tight", "--gains", "--timeout=6", "--format=json"]
    fast = "import time, types; from lipcheck import cli, deadline; "
    fast += "deadline.time = types.SimpleNamespace(monotonic=lambda: 3 * time.monotonic()); cli.main()"
    (output, errors, first), (_, _, second) = run_ranks([*LIPCHECK, *command], ["-c", fast, *command])
    assert (first, second) == (0, 0) and "works alone" not in errors
    assert 0 < json.loads(output)["network"]["lower"] < json.loads(output)["network"]["upper"]
    assert lipcheck.verify(path, input_range=(-2, 2), certificate=tmp_path / "c.npz").passed


@pytest.mark.slow
def test_ranks_share_the_frontier_and_agree_with_one_process(tmp_path):
    torch.save(random_mlp(3, 16, 16, 2), path := tmp_path / "model.pt")
    command = ["-m", "lipcheck", "estimate", str(path), "--input-range=-2,2", "--gap=0.01", "--format=json"]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    alone, shared = (
        subprocess.run([sys.executable, *first, *command], env=environment, capture_output=True, check=True)
        for first in ([], [*launch, f"--master-port={free_port()}"])
    )
    assert b"works alone" not in shared.stderr and json.loads(shared.stdout)["network"]["gap_reached"]
    assert json.loads(shared.stdout)["network"] == json.loads(alone.stdout)["network"]
