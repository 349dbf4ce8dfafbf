"""Rescaling of live modules, against the modules' own forward passes and dense norms."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import lipcheck
from lipcheck.errors import RewriteError, UsageError
from lipcheck.nn import Equilibrium, constrain
from lipcheck.rewrite.rescale import homogeneity
from tests.models import Lambda, conv_of, linear_of, random_mlp
from tests.oracles import jacobian_norm

VECTOR, IMAGE = (1, 4), (1, 2, 4, 4)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def dense(inputs=4, outputs=4, gain=3.0):
    return linear_of(gain * torch.randn(outputs, inputs), torch.randn(outputs))


def conv(inputs=2, outputs=2, **options):
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, **options)
    layer.weight.data *= 6
    return layer


def trained(norm):
    for tensor in norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return norm


def batch_norm():
    return trained(nn.BatchNorm2d(2))


def outputs(model, x):
    result = copy.deepcopy(model).eval().double()(x)
    return torch.cat([y.flatten(1) for y in (result if isinstance(result, tuple) else [result])], 1).detach()


def spectral_norms(model):
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    return [torch.linalg.matrix_norm(layer.weight.double(), 2).item() for layer in layers]


def assert_scaled(model, shape, target=1.0, **options):
    x = torch.randn(32, *shape[1:], dtype=torch.float64)
    expected = outputs(model, x)
    result = lipcheck.normalize(model, target=target, input_shape=shape, **options)
    assert torch.equal(outputs(model, x), expected)
    assert torch.dist(outputs(result.module, x) / result.alpha, expected) < 1e-5 * expected.norm()
    options.pop("exact", None)
    assert lipcheck.estimate(result.module, input_shape=shape, **options).network.upper <= target
    slope = jacobian_norm(copy.deepcopy(result.module).eval().double(), x[:1], norm=options.get("norm", 2))
    assert slope <= target or "input_range" in options
    return result


def tied():
    first, second = dense(), dense()
    second.weight = first.weight
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), dense())


def tied_to_a_tanh():
    model = tied()
    model[1] = nn.Tanh()
    return model


def residual(x, stem, a, b, head):
    x = stem(x).relu()
    return head((x + b(a(x).relu())).relu())


def residual_cnn(x, stem, block, shortcut):
    x = stem(x)
    return F.adaptive_avg_pool2d((block(x) + shortcut(x)).relu(), 1)


def two_heads(x, trunk, policy, value):
    x = trunk(x).relu()
    return policy(x), value(x)


VECTOR_MODELS = {
    "ends in relu": lambda: nn.Sequential(dense(), nn.LeakyReLU(0.2), dense(), nn.ReLU()),
    "prelu and abs": lambda: Lambda(lambda x, a, p, b: b(p(a(x))).abs(), dense(), nn.PReLU(), dense()),
    "gelu inside": lambda: nn.Sequential(dense(), nn.GELU(), dense(), nn.ReLU(), dense()),
    "relu6 inside": lambda: nn.Sequential(dense(), nn.ReLU6(), dense()),
    "residual": lambda: Lambda(residual, *(dense() for _ in range(4))),
    "two heads": lambda: Lambda(two_heads, dense(), dense(), dense(4, 1)),
    "concat": lambda: Lambda(lambda x, a, b: torch.cat([a(x), b(a(x).relu())], 1), dense(), dense()),
    "maximum": lambda: Lambda(lambda x, a, b: torch.maximum(a(x), b(x)), dense(), dense()),
    "fixed scales": lambda: Lambda(lambda x, a, b: 7 * b(a((x - 0.5) / 0.2).relu()), dense(), dense()),
    "a fixed shift": lambda: Lambda(lambda x, a, b: b((a(x) + 1).relu()), dense(), dense()),
    "a layer twice": lambda: Lambda(lambda x, a, b: b(a(a(x).relu())), dense(), dense()),
    "tied": tied,
    "tied to a tanh": tied_to_a_tanh,
    "layer norm last": lambda: nn.Sequential(dense(), trained(nn.LayerNorm(4))),
    "batch norm last": lambda: nn.Sequential(dense(), nn.Tanh(), trained(nn.BatchNorm1d(4))),
    "product": lambda: Lambda(lambda x, a, b: a(x.tanh()) * b(x).sigmoid(), dense(), dense()),
    "square": lambda: Lambda(lambda x, a: a(x.tanh()).square(), dense()),
    "equilibrium last": lambda: nn.Sequential(dense(), nn.Tanh(), Equilibrium(4, 4, tol=1e-9)),
    "tanh equilibrium": lambda: nn.Sequential(Equilibrium(4, 4, activation="tanh"), dense()),
    "weight_norm": lambda: nn.Sequential(parametrizations.weight_norm(dense()), nn.ReLU(), dense()),
    "spectral_norm": lambda: nn.Sequential(dense(), nn.ReLU(), parametrizations.spectral_norm(dense())),
    "constrained": lambda: constrain(random_mlp(4, 4, 3), layer_target=3, input_shape=VECTOR),
}
IMAGE_MODELS = {
    "pooling": lambda: nn.Sequential(conv(), batch_norm(), nn.ReLU(), nn.MaxPool2d(3, 2, 1), conv()),
    "upsampling": lambda: nn.Sequential(conv(padding_mode="reflect"), nn.Upsample(scale_factor=2), conv()),
    "residual with batch norm": lambda: Lambda(
        residual_cnn,
        nn.Sequential(conv(), batch_norm(), nn.ReLU()),
        nn.Sequential(conv(stride=2), batch_norm(), nn.ReLU(), conv(bias=False), batch_norm()),
        nn.Sequential(conv(stride=2), batch_norm()),
    ),
}


@pytest.mark.parametrize("name", [*VECTOR_MODELS, *IMAGE_MODELS])
def test_the_function_becomes_a_multiple_of_itself_and_lands_near_the_target(name):
    model = (VECTOR_MODELS | IMAGE_MODELS)[name]()
    result = assert_scaled(model, VECTOR if name in VECTOR_MODELS else IMAGE, target=0.2)
    assert result.after.network.upper > 0.197
    assert result.drift is None


def test_a_relu_chain_ends_with_equal_layers_at_or_below_one():
    model = nn.Sequential(dense(gain=0.01), nn.ReLU(), dense(gain=50), nn.ReLU(), dense())
    result = assert_scaled(model, VECTOR)
    assert all(0.999 < norm <= 1 for norm in spectral_norms(result.module))
    again = lipcheck.normalize(result.module, target=1)
    assert spectral_norms(again.module) == spectral_norms(result.module)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"target": 1, "exact": True}, {"target": 0.9}, {"target": 1.1}])
def test_a_chain_lands_on_the_target_where_its_layers_need_not_meet_one(options):
    model = nn.Sequential(*(step for _ in range(4) for step in (dense(), nn.ReLU())))
    assert assert_scaled(model, VECTOR, **options).after.network.upper > 0.99 * options["target"]


@pytest.mark.slow
def test_tight_shrinks_less():
    model = nn.Sequential(dense(), nn.ReLU(), dense())
    result = lipcheck.normalize(model, target=1, tight=True)
    assert 0.98 < result.after.network.upper <= 1
    assert result.alpha > lipcheck.normalize(model, target=1).alpha


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"norm": 1}, {"norm": "inf"}, {"input_range": (0, 0.1)}])
def test_other_norms_and_ranges(options):
    result = assert_scaled(VECTOR_MODELS["residual"](), VECTOR, **options)
    assert result.after.network.upper > 0.98


@pytest.mark.slow
@pytest.mark.parametrize("squash", [nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid(), nn.Tanh()])
def test_the_logits_of_a_final_squashing_are_scaled(squash):
    model, x = nn.Sequential(dense(), nn.Tanh(), dense(), squash, nn.Flatten()), torch.randn(99, 4).double()
    result = lipcheck.normalize(model, target=0.5, data=x)
    assert result.logits
    assert 0.49 < result.after.network.upper <= 0.5
    assert torch.allclose(outputs(result.module, x), squash(result.alpha * outputs(model[:3], x)), atol=1e-6)
    assert result.drift.agreement > 0.95  # Where the original saturates, its own ties are broken.


@pytest.mark.slow
def test_a_saturated_sigmoid_on_a_range_gets_steeper_before_it_gets_flatter():
    model = nn.Sequential(linear_of([[100.0]], [3.0]), nn.Sigmoid())
    result = lipcheck.normalize(model, target=1, input_range=(0, 1), tight=True)
    assert 0.9 < jacobian_norm(result.module.double(), torch.zeros(1, 1)) <= 1


def test_a_policy_with_a_fixed_action_scale_has_its_logits_scaled():
    model = Lambda(lambda x, a: 2 * a(x).tanh() + 1, dense())
    result = lipcheck.normalize(model, target=1, input_shape=VECTOR)
    assert spectral_norms(result.module) == pytest.approx([0.5], rel=1e-3)


def test_a_scale_for_each_output_behind_a_squashing_keeps_the_predictions():
    norm = nn.BatchNorm1d(4)
    norm.weight.data, norm.bias.data = torch.tensor([1.0, 2, 3, 4]), torch.tensor([0.5, 0, -0.5, 0])
    model, x = (
        nn.Sequential(dense(), nn.Tanh(), Lambda(lambda x, n: x * n.weight + n.bias, norm)),
        torch.randn(99, 4),
    )
    result = lipcheck.normalize(model, target=0.1, input_shape=VECTOR)
    assert result.after.network.upper <= 0.1
    assert torch.allclose(result.module(x), result.alpha * model(x), atol=1e-6)


@pytest.mark.parametrize("reorder", [lambda p: p.flip(1), lambda p: -p])
def test_accuracy_is_that_of_the_outputs_and_not_of_their_logits(reorder):
    model, x = Lambda(lambda x, a: reorder(a(x).softmax(1)), dense()), torch.randn(99, 4)
    result = lipcheck.normalize(model, target=0.1, input_shape=VECTOR, data=(x, model(x).argmax(1)))
    assert (result.drift.accuracy_before, result.drift.accuracy_after) == (1, 1)


def test_a_model_below_the_target_stays_unless_exact():
    model = random_mlp(4, 4, 3)
    result = lipcheck.normalize(model, target=50)
    assert result.alpha == 1
    assert "already meets" in result.notices[-1]
    assert all(map(torch.equal, result.module.parameters(), model.parameters()))
    assert assert_scaled(model, VECTOR, target=50, exact=True).after.network.upper > 49.5


def test_a_constant_model_is_left_alone():
    model = nn.Sequential(dense(), nn.ReLU(), dense(gain=0))
    assert lipcheck.normalize(model, target=1, exact=True).after.network.upper < 1e-100


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_are_scaled_without_rounding(dtype):
    model, x = VECTOR_MODELS["residual"]().to(dtype), torch.randn(50, 4).double()
    result = lipcheck.normalize(model, target=20, input_shape=VECTOR)
    assert 10 <= result.after.network.upper <= 20
    assert torch.equal(outputs(result.module, x), result.alpha * outputs(model, x))


def test_until_keeps_the_other_head():
    model, x = VECTOR_MODELS["two heads"](), torch.randn(9, 4).double()
    result = lipcheck.normalize(model, target=1, input_shape=VECTOR, until="layers.1")
    factors = torch.tensor([result.alpha] * 4 + [1])
    assert result.after.network.upper <= 1
    assert torch.allclose(outputs(result.module, x), factors * outputs(model, x), atol=1e-4)


def test_until_a_hidden_layer_keeps_the_whole_function():
    model, x = nn.Sequential(dense(), nn.ReLU(), dense()), torch.randn(9, 4).double()
    result = lipcheck.normalize(model, target=1, until="1")
    assert spectral_norms(result.module)[0] <= 1
    assert torch.allclose(outputs(result.module, x), outputs(model, x), atol=1e-4)


def test_until_the_logits_keeps_the_argmax_after_them():
    model, x = Lambda(lambda x, a: a(x).argmax(1), dense()), torch.randn(30, 4)
    result = lipcheck.normalize(model, target=1, input_shape=VECTOR, until="layers.0")
    assert torch.equal(result.module(x), model(x))
    assert spectral_norms(result.module)[0] <= 1


def unit_residual_blocks():
    def block():
        return Lambda(lambda x, a, b: x + b(a(x).relu()), linear_of([[1.0]]), linear_of([[1.0]]))

    return nn.Sequential(block(), block(), block())


@pytest.mark.parametrize(
    ("make", "width", "message"),
    [
        (unit_residual_blocks, 1, "such as a skip"),
        (lambda: nn.Sequential(dense(), nn.GELU()), 4, r"'1' \(gelu\) does not pass a factor"),
        (lambda: Lambda(lambda x, a: a(x) + 1, dense()), 4, "a bias that is not stored"),
        (lambda: Lambda(lambda x, a: a(x) * x, dense()), 4, "is unbounded.*--input-range"),
        (lambda: nn.Sequential(dense(gain=1e4), nn.Tanh(), dense(gain=1e4)).half(), 4, "underflow"),
        (lambda: nn.Sequential(dense(gain=1e12), nn.Tanh(), dense(), nn.Softmax(1)), 4, "underflow"),
    ],
)
def test_refusals_say_why(make, width, message):
    with pytest.raises(RewriteError, match=message):
        lipcheck.normalize(make(), target=1, input_shape=(1, width))


def test_scores_that_would_all_round_to_a_half_are_refused():
    model = nn.Sequential(conv(), nn.Softmax(1))
    with pytest.raises(RewriteError, match="differences between the rescaled outputs would underflow"):
        lipcheck.normalize(model, target=1e-10, input_shape=IMAGE)


def test_a_hidden_value_that_would_underflow_is_refused():
    model = nn.Sequential(linear_of([[1.0]]), nn.ReLU(), Lambda(lambda x: x * 100 * 100 * 100)).half()
    with pytest.raises(RewriteError, match=r"output of '0' would underflow torch\.float16"):
        lipcheck.normalize(model, target=100, input_shape=(1, 1), input_range=(0, 0.001))


def test_a_plan_that_would_change_the_function_is_caught(monkeypatch):
    monkeypatch.setattr(homogeneity, "_is_homogeneous", lambda op: True)
    with pytest.raises(RewriteError, match="differs from a multiple"):
        lipcheck.normalize(nn.Sequential(dense(), nn.Tanh(), dense()), target=1)


def test_per_layer_scales_each_output_and_leaves_small_layers():
    model = nn.Sequential(dense(), nn.GELU(), dense(gain=0.01), nn.GELU())
    result = lipcheck.normalize(model, target=2, per_layer=True)
    sigma, x = spectral_norms(model)[0], torch.randn(5, 4)
    assert torch.allclose(result.module[0](x), 2 / sigma * model[0](x), rtol=1e-3)
    assert torch.equal(result.module[2].weight, model[2].weight)
    exact = lipcheck.normalize(model, target=2, per_layer=True, exact=True)
    assert all(1.999 < norm <= 2 for norm in spectral_norms(exact.module))


def test_per_layer_does_not_claim_the_network():
    result = lipcheck.normalize(unit_residual_blocks(), target=1, per_layer=True, input_shape=(1, 1))
    assert result.after.network.upper == pytest.approx(8, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("norm", [1, 2, float("inf")])
def test_per_layer_meets_the_target_after_rounding(norm, dtype):
    model = nn.Sequential(*(linear_of(3 * torch.randn(4, 4)) for _ in range(8))).to(dtype)
    for layer in lipcheck.normalize(model, target=0.7, per_layer=True, norm=norm).module:
        assert 0.68 < torch.linalg.matrix_norm(layer.weight.double(), norm) <= 0.7


def test_layer_globs_choose_and_a_tied_weight_is_pointed_out():
    model = tied()
    result = lipcheck.normalize(model, target=1, per_layer=True, layer="[0]")
    assert spectral_norms(result.module) == pytest.approx([1, 1, spectral_norms(model)[2]], rel=1e-3)
    assert result.module[0].weight is result.module[2].weight
    assert not any("changed with it" in notice for notice in result.notices)  # It goes by both names.
    model = nn.Sequential(nn.Embedding(3, 2), linear_of([[4.0, 0], [0, 2], [0, 0]]))
    model[0].weight = model[1].weight
    result = lipcheck.normalize(model, target=1, per_layer=True, layer="1", input_shape=(1, 1))
    assert "changed with it: 0" in result.notices[-1]


def test_a_stale_spectral_norm_and_a_pruning_mask_count_as_they_act():
    layer = nn.utils.spectral_norm(linear_of([[4.0, 0], [0, 2]])).eval()
    layer.weight_u.data = layer.weight_v.data = torch.tensor([0.0, 1])
    pruned = prune.custom_from_mask(linear_of([[2.0, 9], [0, 1]]), "weight", torch.eye(2))
    for model in layer, pruned:
        rescaled = lipcheck.normalize(model, target=1, input_shape=(1, 2)).module
        assert torch.linalg.matrix_norm(rescaled(torch.eye(2)), 2).item() == pytest.approx(1, rel=1e-3)


def test_per_layer_scales_a_convolution_by_its_real_norm():
    layer = conv_of(torch.full((3, 3), 1 / 3), padding=1)
    rescaled = lipcheck.normalize(layer, target=1, per_layer=True, input_shape=(1, 1, 8, 8)).module
    assert rescaled.weight[0, 0, 0, 0].item() == pytest.approx(1 / 3 / 2.763620, rel=1e-3)


def test_batch_norm_and_overlapping_pooling_count_towards_the_target():
    norm = nn.BatchNorm1d(2)
    norm.weight.data, norm.running_var.data = torch.tensor([1.0, -3]), torch.tensor([1, 0.25])
    assert assert_scaled(nn.Sequential(linear_of(torch.eye(2)), norm), (1, 2)).alpha < 1 / 5.99988
    pooled = nn.Sequential(conv_of([[1.0]]), nn.MaxPool2d(3, 2, 1))
    assert assert_scaled(pooled, (1, 1, 4, 4)).alpha == pytest.approx(0.5, rel=1e-3)


def test_accuracy_and_json():
    model, x = random_mlp(4, 8, 3), torch.randn(40, 4)
    labels = model(x).argmax(1)
    labels[:10] = (labels[:10] + 1) % 3
    result = lipcheck.normalize(model, target=0.1, data=(x, labels))
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert data["drift"]["accuracy_before"] == data["drift"]["accuracy_after"] == 0.75
    assert data["drift"]["change"] == pytest.approx(1 - data["alpha"])
    assert data["after"]["network"]["upper"] <= data["target"] < data["before"]["network"]["upper"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"target": bad}, "finite number above 0") for bad in (0, -1, float("nan"), float("inf"), "1")),
        ({"layer": "0"}, "--per-layer"),
        ({"layer": "fc*", "per_layer": True}, "matches no"),
        ({"in_place": True}, "never changed in place"),
        ({"output": "a.pt"}, "the result's `module`"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(UsageError, match=message):
        lipcheck.normalize(random_mlp(4, 3), **{"target": 1} | options)
