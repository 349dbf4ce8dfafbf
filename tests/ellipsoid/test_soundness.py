"""No pattern of slopes beats a proof, however the graph is planned and whatever the choices."""

import math
import random
from decimal import Decimal

import pytest
import torch
from torch import nn

from lipcheck.proof.ellipsoid.planner import Capacity, plan_for
from lipcheck.proof.ellipsoid.steps import Enclose
from lipcheck.rounding import root
from lipcheck.search.ellipsoid.multipliers import Choice, closed_form
from lipcheck.search.ellipsoid.search import Search, quick_recipes, trial
from lipcheck.search.ellipsoid.tuning import Tuner
from tests.ellipsoid.oracles import Linearised, closed_form_bound, direction_bounds, sectors_of, tuned_bound
from tests.graphs import layerwise_of
from tests.models import Lambda, linear_of, random_mlp
from tests.oracles import jacobian_norm
from tests.random_models import random_model
from tests.seeds import seeds

SEEDS = seeds(9)
BY_FREQUENCY, BY_ENTRY, CRAMPED = Capacity(256, 2**24, 0), Capacity(2048, 2**26, 2048), Capacity(4, 2**12, 0)


def random_cnn(seed, *, linear=False):
    """One or two channels, so that the worst pattern comes close to the bound."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank, channels = rng.choice([1, 1, 2]), rng.randint(1, 2)
    conv_type, mean_type, max_type = (
        getattr(nn, f"{name}{rank}d") for name in ("Conv", "AvgPool", "MaxPool")
    )

    def activation():
        return nn.Identity() if linear else rng.choice([nn.ReLU(), nn.ReLU(), nn.LeakyReLU(0.7), nn.GELU()])

    def conv(kernel=3, stride=1, padding=1, **options):
        return conv_type(channels, channels, kernel, stride, padding, **options)

    def block():
        stride = rng.randint(1, 2)
        body = nn.Sequential(conv(stride=stride), activation(), conv())
        options = {"dilation": rng.randint(1, 2), "groups": rng.choice([1, channels])}
        return rng.choice([
            conv(rng.randint(1, 3), rng.randint(1, 3), rng.randint(0, 3), **options),
            Lambda(lambda x, f, g: f(x) + g(x), body, conv(1, stride, 0) if stride > 1 else nn.Identity()),
            Lambda(lambda x, f, g: g(torch.cat([x, f(x)], 1)), conv(), conv_type(2 * channels, channels, 2)),
            (mean_type if linear or rng.random() < 0.6 else max_type)(rng.randint(2, 3), stride, 1),
        ])  # fmt: skip

    shape = (
        rng.choice([1, 1, 1, 2]),
        channels,
        *(rng.randint(6, 20 if rank == 1 else 8) for _ in range(rank)),
    )
    x, layers = torch.zeros(shape), []
    for _ in range(rng.randint(2, 4)):
        if min(x.shape[2:]) >= 5:
            layers += [block(), activation()]
            x = layers[-2](x)
    if all(isinstance(layer, max_type) for layer in layers[::2]):
        layers.append(conv())  # With no linear map there would be no ellipsoid to test.
    heads = [
        [],
        [nn.Flatten(), nn.Linear(x[0].numel(), 3)],
        [Lambda(lambda x: x.mean(tuple(range(2, 2 + rank)))), nn.Linear(channels, 3)],
    ]
    return nn.Sequential(*layers, *rng.choice(heads)).eval(), shape


def proved_bounds(layerwise, *, search=False):
    for limits in (BY_FREQUENCY, BY_ENTRY, CRAMPED):
        if plan := plan_for(sectors_of(layerwise), limits):
            outcomes = [trial(plan, recipe, "cpu") for recipe in quick_recipes(plan, "cpu")]
            assert outcomes[0], "the closed form always has a proof"
            if search and limits is BY_FREQUENCY:
                outcomes += Search(plan, "cpu").run(lambda: None)
            yield from (float(root(outcome.block.peak)) for outcome in outcomes if outcome)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_pattern_beats_a_graph_of_any_operators(seed):
    input_range = [None, (-1.0, 1.0), (0.2, 0.3)][seed % 3]
    layerwise = layerwise_of(*random_model(seed, products=bool(input_range)), input_range)
    steepest = Linearised(layerwise).steepest_pattern()
    assert all(steepest <= bound * (1 + 1e-9) for bound in proved_bounds(layerwise))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_pattern_beats_a_convolutional_network(seed):
    layerwise = layerwise_of(*random_cnn(seed))
    assert Linearised(layerwise).steepest_pattern() <= min(proved_bounds(layerwise, search=seed % 9 == 0))


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_linear_network_is_exact_entry_by_entry_and_never_lower_by_frequency(seed):
    model, shape = random_cnn(seed, linear=True)
    least = min(proved_bounds(layerwise_of(model, shape)))
    truth = jacobian_norm(model.double(), torch.zeros(shape))
    assert truth <= least <= truth * (1 + 1e-6)


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.parametrize("maker", [random_model, random_cnn])
def test_rounding_to_nearest_gives_the_proved_bound_but_for_its_margins(maker, seed):
    plan = plan_for(sectors_of(layerwise_of(*maker(seed))), BY_FREQUENCY)
    tuner = Tuner(plan, closed_form(plan), torch.zeros((), dtype=torch.float64))
    (log_square,) = tuner.descend(0.0, 1)
    # Tuning smooths the largest of several terms.
    assert trial(plan, tuner.choices, "cpu").score == pytest.approx(log_square / 2, abs=0.01)


def test_the_crop_between_two_convolutions_counts():
    """On a torus without the padding's zeros, these two branches would cancel."""
    left, right = (nn.Conv1d(1, 1, 3, padding=1, bias=False) for _ in range(2))
    left.weight.data, right.weight.data = torch.tensor([[[1.0, 0, 0]]]), torch.tensor([[[0, 0, 1.0]]])
    model = Lambda(lambda x, f, g: x - g(f(x)), left, right)
    assert min(proved_bounds(layerwise_of(model, (1, 1, 9)))) >= 1


@pytest.mark.parametrize("headroom", [math.nan, math.inf, -1.0, 0.0, 0.5, 1.0, 1 + 1e-15, 1e30])
@pytest.mark.parametrize("spread", [0.0, 1.0, 1e3, math.nan])
def test_bad_choices_give_a_loose_bound_or_none(headroom, spread):
    layerwise = layerwise_of(Lambda(lambda x, f: x.softmax(1) + f(x), random_mlp(3, 4, 3)), (1, 3))
    plan = plan_for(sectors_of(layerwise), BY_ENTRY)
    choices = {
        step: Choice(
            headroom, spread * torch.arange(step.count).double().sin() if isinstance(step, Enclose) else None
        )
        for step in closed_form(plan)
    }
    outcome = trial(plan, choices, "cpu")
    assert outcome is None or root(outcome.block.peak) >= Linearised(layerwise).steepest_pattern(rounds=4)
    assert outcome or not (headroom == 0.5 and spread == 1)


@pytest.mark.parametrize("weight", [2.0**100, 2.0**-100])
def test_bounds_beyond_the_range_of_a_float(weight):
    model = nn.Sequential(*(layer for _ in range(12) for layer in (linear_of([[weight]]), nn.ReLU())))
    layerwise, truth = layerwise_of(model.double(), (1, 1)), Decimal(weight) ** 12
    for bound in (closed_form_bound(layerwise), tuned_bound(layerwise)):
        assert 1 <= bound / truth <= 1.001


def test_cancellation_is_covered_by_the_rounding_margin():
    first, second = nn.Linear(1, 3).double(), nn.Linear(3, 1).double()
    first.weight.data = torch.tensor([[1e9], [1.0], [-1e9]], dtype=torch.float64)
    second.weight.data = torch.ones(1, 3, dtype=torch.float64)
    assert closed_form_bound(layerwise_of(nn.Sequential(first, second), (1, 1))) >= 1


def test_dead_layers_and_neurons():
    model = random_mlp(4, 6, 6, 2)
    model[0].weight.data[0] = model[2].weight.data[:, 1] = 0
    layerwise = layerwise_of(model, (1, 4))
    assert (
        Linearised(layerwise).steepest_pattern()
        <= tuned_bound(layerwise)
        <= Linearised(layerwise).lipsdp() * 1.005
    )
    model[2].weight.data.zero_()
    layerwise = layerwise_of(model, (1, 4))
    assert 0 <= tuned_bound(layerwise) < 1e-20 and 0 <= closed_form_bound(layerwise) < 1e-20


@pytest.mark.parametrize("convolutional", [False, True])
def test_no_pattern_beats_the_bound_of_a_direction(convolutional):
    torch.manual_seed(0)
    front = [nn.Conv1d(2, 3, 3, 2, 1), nn.ReLU(), nn.Flatten()] if convolutional else [nn.Flatten()]
    model = nn.Sequential(*front, random_mlp(150 if convolutional else 200, 8, 3))
    layerwise = layerwise_of(model, (1, 2, 100))
    directions = torch.tensor([[1, -1, 0], [0, 1, -1], [0, 0, 0], [3, 0, 0]], dtype=torch.float64)
    quick, tuned = (direction_bounds(layerwise, directions, tune=tune) for tune in (False, True))
    oracle = Linearised(layerwise)
    steepest = torch.tensor([oracle.steepest_pattern(row) for row in directions])
    assert (steepest <= tuned).all() and (tuned <= quick).all() and (tuned <= 1.6 * steepest + 1e-30).all()
