"""The norm at each sample against a dense float64 Jacobian, for models with and without rules."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lipcheck
from lipcheck import budget
from lipcheck.nn import Equilibrium, FixedPoint, NeuralODE
from lipcheck.profiling import onednn, run
from lipcheck.profiling.steepest import _bidiagonalised
from tests.models import Lambda, linear_of, random_mlp
from tests.profile.oracle import NORMS, jacobians, norms, true_slopes


def slopes(model, x, **options):
    return list(lipcheck.profile(model, data=x, **options).slopes)


def close(values):
    return pytest.approx(values, rel=1e-3)


def small_cnn():
    norm = nn.BatchNorm2d(4)
    norm.running_var.uniform_(0.5, 2), norm.weight.data.normal_()
    layers = [
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        norm,
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
    ]
    return nn.Sequential(*layers, nn.ConvTranspose2d(4, 2, 2, 2), nn.Flatten(), nn.Linear(72, 20)).eval()


class Loop(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.w = linear_of(torch.randn(width, width) * 0.3 / width**0.5)

    def forward(self, z, x):
        return torch.tanh(self.w(z) + x)


class Untaped(torch.autograd.Function):
    """sin, with a backward pass that cannot be differentiated and does not say so."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.detach() * ctx.saved_tensors[0].detach().cos()


MODELS = {
    "convolutions": (small_cnn, (2, 6, 6)),
    "more outputs than inputs": (lambda: random_mlp(20, 30, 40, activation=nn.Tanh), (20,)),
    "wide rows": (lambda: random_mlp(3, 8, 2, activation=nn.GELU), (40, 3)),
    "time first": (
        lambda: Lambda(lambda x, f: f(x.transpose(0, 1)), nn.TransformerEncoderLayer(8, 2, 16, 0.0)),
        (5, 8),
    ),
    "fused attention": (lambda: Lambda(lambda x: F.scaled_dot_product_attention(x, x, x)), (2, 4, 4)),
    "lstm": (lambda: Lambda(lambda x, cell: cell(x)[0], nn.LSTM(4, 5, batch_first=True)), (6, 4)),
    "no rule": (lambda: Lambda(lambda x: torch.linalg.inv(x + 5 * torch.eye(4).to(x)).cumsum(1)), (4, 4)),
    "branches": (lambda: Lambda(lambda x, f: f(x) if x.sum() > 0 else x.exp(), nn.Linear(16, 16)), (16,)),
    "mixes a batch": (lambda: Lambda(lambda x: x / x.abs().max() + x.mean(0).sin()), (16,)),
    "no second backward": (
        lambda: Lambda(lambda x, f: torch.cdist(x, f.weight, p=1.5), nn.Linear(14, 20)),
        (14,),
    ),
    "a backward that leaves the tape": (
        lambda: Lambda(lambda x, f: x + f(Untaped.apply(x)), nn.Linear(200, 200)),
        (200,),
    ),
    "fixed point": (lambda: nn.Sequential(nn.Linear(6, 150), FixedPoint(Loop(150))), (6,)),
    "equilibrium": (lambda: nn.Sequential(Equilibrium(14, 16), nn.Linear(16, 3)), (14,)),
    "flow": (lambda: NeuralODE(random_mlp(2, 4, 2, activation=nn.Tanh), resolution=1), (2,)),
}


@pytest.mark.parametrize("name", MODELS)
def test_l2(name):
    make, shape = MODELS[name]
    model, x = make().eval(), torch.randn(3, *shape)
    assert slopes(model, x) == close(true_slopes(model, x))


@pytest.mark.parametrize("norm", NORMS[1:])
@pytest.mark.parametrize("name", ["convolutions", "more outputs than inputs", "no second backward"])
def test_other_norms_are_exact(name, norm):
    make, shape = MODELS[name]
    model, x = make().eval(), torch.randn(3, *shape)
    result = lipcheck.profile(model, data=x, norm=norm)
    assert result.accurate
    assert result.slopes == pytest.approx(true_slopes(model, x, norm), rel=1e-5)


@pytest.mark.parametrize("norm", NORMS[1:])
def test_two_long_sides_are_searched_and_the_report_says_so(norm, monkeypatch):
    monkeypatch.setattr(budget, "PROFILE_EXACT_SIDE", 50)
    model, x = random_mlp(100, 100, 100), torch.randn(4, 100)
    result = lipcheck.profile(model, data=x, norm=norm)
    shares = torch.tensor(result.slopes) / torch.tensor(true_slopes(model, x, norm))
    assert shares.min() > 0.9
    assert shares.max() < 1.00001
    assert not result.accurate
    assert "searched for" in result.assumptions[-1]


@pytest.mark.parametrize("second", [0.997, 0.99, 0.9])
def test_the_second_singular_value_is_never_taken_for_the_first(second):
    """Each sample turns the top two axes another way, so that some hide the first from the start."""
    angles = torch.linspace(0, math.pi, 200)
    spectrum = torch.cat([torch.tensor([1, second]), 0.1 * torch.rand(38)])

    def turned(x):
        y, angle = x[:, 1:] * spectrum, x[:, :1].round() / 1000
        a, b = y[:, :1], y[:, 1:2]
        return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos(), y[:, 2:]], 1)

    x = torch.cat([(1000 * angles[:, None]).round(), torch.zeros(200, 40)], 1)
    assert slopes(Lambda(turned), x) == close([1.0] * 200)


def test_the_rule_for_large_models_does_not_stop_on_a_value_that_is_still_rising():
    """Among so many starts, some are nearly at right angles to the top axis."""
    spectrum, start = 1 / torch.arange(1.0, 301).double().sqrt(), F.normalize(torch.randn(4000, 300).double())
    _, far, _ = _bidiagonalised(spectrum.mul, spectrum.mul, start, budget.PROFILE_RISK_IF_LARGE)
    assert far.norm(dim=1).tolist() == close([1.0] * 4000)


def test_a_crowded_spectrum():
    gains = torch.linspace(0, 1, 5000)
    assert slopes(Lambda(lambda x: x * gains), torch.ones(1, 5000)) == close([1.0])


@pytest.mark.parametrize("gain", [1e-25, 0.0, 1e25])
def test_slopes_whose_squares_leave_float32(gain):
    weight = torch.randn(20, 30)
    truth = gain * torch.linalg.matrix_norm(weight.double(), 2).item()
    assert slopes(linear_of(gain * weight), torch.randn(2, 30)) == pytest.approx([truth] * 2, rel=1e-3, abs=0)


def test_a_slope_does_not_depend_on_its_batch(monkeypatch):
    model, x = random_mlp(30, 40, 30), torch.randn(7, 30)
    together = slopes(model, x)
    monkeypatch.setattr(budget, "PROFILE_MOST_SAMPLES", 1)
    assert slopes(model, x) == pytest.approx(together, rel=2e-6)


@pytest.mark.parametrize("name", ["convolutions", "wide rows", "time first", "fused attention"])
def test_ordinary_models_take_the_quick_way(name, monkeypatch):
    monkeypatch.setattr(run._Run, "_alone", None)
    monkeypatch.setattr(run, "DifferencedJacobian", None)
    make, shape = MODELS[name]
    assert len(slopes(make().eval(), torch.randn(3, *shape))) == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    model, x = random_mlp(20, 20, 20, activation=nn.Tanh).to(dtype), torch.randn(3, 20)
    assert slopes(model, x) == close(true_slopes(model, x))
    assert model[0].weight.dtype == dtype


def frozen(x, f):
    with torch.no_grad():
        features = f(x)
    return x + 0.1 * features


@pytest.mark.parametrize(
    "fn", [frozen, lambda x, f: x + 0.1 * f(x).detach(), lambda x, f: x + 0.1 * f(x.data)]
)
def test_a_path_that_autograd_would_drop_counts(fn):
    f, x = nn.Linear(5, 5), torch.randn(3, 5)
    assert slopes(Lambda(fn, f), x) == close(true_slopes(Lambda(lambda x, f: x + 0.1 * f(x), f), x))


def test_a_forward_that_takes_a_gradient():
    def step(x):
        with torch.enable_grad():
            point = x.detach().requires_grad_()
            return x - torch.autograd.grad(point.sin().sum(), point)[0]

    x = torch.randn(3, 4)
    assert slopes(Lambda(step), x) == close(true_slopes(lambda x: x - x.cos(), x))


def test_a_solver_with_a_gradient_of_its_own():
    def solved(x):
        with torch.no_grad():
            z = torch.zeros_like(x)
            for _ in range(40):
                z = 0.5 * z + x
        z = 0.5 * z + x
        z.register_hook(lambda gradient: 2 * gradient)
        return z

    assert slopes(Lambda(solved), torch.randn(2, 3)) == close([2, 2])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + torch.from_numpy(5 * x.detach().numpy()),
        lambda x: 0.01 * x + (x * 100).round() / 100,
    ],
    ids=["numpy", "rounding"],
)
def test_a_change_that_autograd_cannot_see_is_refused(fn):
    with pytest.raises(lipcheck.ModelError, match="would be too low"):
        lipcheck.profile(Lambda(fn), data=torch.randn(3, 400), max_slope=1.5)


def test_a_model_that_keeps_a_state_is_refused():
    calls = []
    with pytest.raises(lipcheck.ModelError, match="keeps a state"):
        slopes(Lambda(lambda x: calls.append(1) or x * len(calls)), torch.randn(3, 4))


def test_a_model_that_samples_gets_one_draw():
    result = lipcheck.profile(Lambda(lambda x: x * torch.randn_like(x)), data=torch.randn(3, 4))
    assert len(set(result.slopes)) == 1
    assert "random numbers" in result.assumptions[0]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("fn", [torch.sqrt, lambda x: (x - 0.5).log()], ids=["slope", "value"])
def test_what_is_not_finite_stays_with_its_sample(fn, width, norm):
    x = torch.ones(3, width)
    x[1, 0] = 0
    result = lipcheck.profile(
        Lambda(lambda x, f: f(fn(x)), linear_of(torch.eye(width))), data=x, norm=norm, max_slope=9
    )
    assert [math.isfinite(slope) for slope in result.slopes] == [True, False, True]
    assert result.to_dict()["slopes"][1] == "inf"
    assert (result.checks[0].verdict, result.checks[0].sample) == ("violated", "sample 1")


def test_the_module_comes_back_unchanged():
    model = small_cnn().train()
    model[0].bias.requires_grad_(False)
    before = {key: (tensor.clone(), tensor.data_ptr()) for key, tensor in model.state_dict().items()}
    x, state = torch.randn(3, 2, 6, 6), torch.get_rng_state()
    with torch.inference_mode():
        result = lipcheck.profile(model, data=x)
    assert state.equal(torch.get_rng_state())
    assert result.slopes == close(true_slopes(model, x))
    assert all(
        t.equal(before[key][0]) and t.data_ptr() == before[key][1] for key, t in model.state_dict().items()
    )
    assert [each.requires_grad for each in model[0].parameters()] == [True, False]
    assert all(
        each.training and not each._forward_hooks and "forward" not in vars(each) for each in model.modules()
    )
    assert not x.requires_grad
    with pytest.raises(lipcheck.UsageError, match="training mode"):
        lipcheck.profile(model, data=x, max_slope=1e9)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", ["plain", "differenced"])
def test_each_layer_stretches_the_steepest_direction(name, norm):
    first, second = linear_of(torch.randn(20, 16)), linear_of(torch.randn(18, 20))
    middle = Untaped.apply if name == "differenced" else torch.sin
    model, x = Lambda(lambda x, a, b: b(middle(a(x))), first, second), 0.1 * torch.randn(1, 16)
    result = lipcheck.profile(model, data=x, norm=norm)
    direction = torch.from_numpy(result.direction).flatten()
    (jacobian,) = jacobians(model, x)
    inner = first.weight.double() @ direction
    lengths = [each.norm(norm).item() for each in (inner, first(x)[0].cos() * inner, jacobian @ direction)]
    assert lengths[2] == close(norms([jacobian], norm)[0])
    assert [layer.name for layer in result.layers] == ["layers.0", "layers.1"]
    assert [layer.max for layer in result.layers] == close(lengths[::2])
    assert [layer.own for layer in result.layers] == close([lengths[0], lengths[2] / lengths[1]])


def test_layers_go_by_the_names_that_estimate_gives():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.twice, self.normed = (
                nn.Linear(8, 8),
                nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
            )
            self.attention, self.head = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(3, 8)

        def forward(self, x):
            x = self.normed(self.twice(self.twice(x)))
            return self.attention(x, x, x)[0] @ self.head.weight

    model = Mixed().eval()
    proved = [
        layer.name
        for layer in lipcheck.estimate(model, input_shape=(1, 4, 8)).layers
        if layer.kind == "linear"
    ]
    assert [layer.name for layer in lipcheck.profile(model, data=torch.randn(2, 4, 8)).layers] == proved


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(6, 5), (3, 6)),
        (
            lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 3), padding=(2, 0), dilation=(2, 1), groups=2),
            (4, 8, 9),
        ),
        (lambda: nn.Conv2d(4, 4, 3, stride=2, groups=4, bias=False), (4, 6, 7)),
        (lambda: nn.Conv2d(2, 3, 1, stride=3, padding=1), (2, 6, 7)),
        (lambda: nn.Conv2d(2, 3, 3, padding="same"), (2, 4, 4)),
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_the_kernels_for_large_layers(make, shape, count, monkeypatch):
    monkeypatch.setattr(onednn, "_FEWEST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(run, "DifferencedJacobian", None)
    model = Lambda(lambda x, f: f(x).view(1, -1).sin_(), make())
    x = torch.randn(count, *shape)
    assert slopes(model, x) == close(true_slopes(model, x))
