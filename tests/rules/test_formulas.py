"""Functions of one variable that are spelt in several nodes, against autograd and mpmath."""

import math
import random

import mpmath
import pytest
import torch
from torch import cos, exp, log, nn, relu, sigmoid, sin, tanh
from torch.nn import functional

import lipcheck
from lipcheck.graph import Box
from lipcheck.ops import activations
from lipcheck.ops.formulas.tails import fading
from tests.graphs import layerwise_of, report_of
from tests.models import Lambda, random_mlp
from tests.seeds import seeds

T = torch.tensor([0.25, 0.7, 1.3])
TRUTHS = {
    "bump": (lambda x: exp(-(x**2)), math.sqrt(2 / math.e)),
    "bumps": (lambda x: exp(-((x - 3 * T) ** 2) / (2 * T**2)), 4 / math.sqrt(math.e)),
    "odd bump": (lambda x: x * exp(-x * x), 1),
    "wide odd bump": (lambda x: x * exp(-((x / 1e4) ** 2)), 1),
    "wavelet": (lambda x: (1 - x * x) * exp(-x * x / 2), 1.38011904),
    "shrinkage": (lambda x: relu(x - T) - relu(-x - T), 1),
    "shrinkage by sign": (lambda x: x.sign() * relu(x.abs() - (T - 0.25)), 1),
    "shrinkage by where": (lambda x: torch.where(x.abs() > T, x - T * x.sign(), 0.0), 1),
    "elu by where": (lambda x: torch.where(x > 0, x, T * (exp(x) - 1)), T[2].item()),
    "a formula as a piece": (lambda x: torch.where(x > 0, x / 2, x * exp(x)), 1),
    "pieces by masks": (lambda x: (x > 0) * x + (x <= 0) * x / (1 + x * x).sqrt(), 1),
    "elu by relu": (lambda x: relu(x) - relu(1 - exp(x)), 1),
    "kinks at one point": (lambda x: relu(x - 0.3) - relu(0.3 - x), 1),
    "hat": (lambda x: relu(x + 1) - 2 * relu(x) + relu(x - 1), 1),
    "hats": (lambda x: relu(1 - x.abs()) + 0.5 * relu(1 - (x - 1).abs()), 1),
    "leak": (lambda x: torch.maximum(x, 0.1 * x), 1),
    "clipped square": (lambda x: (x * x).clamp(max=1), 2),
    "witch": (lambda x: 1 / (1 + x * x), 3 * math.sqrt(3) / 8),
    "over a root": (lambda x: x / (1 + x * x).sqrt(), 1),
    "over a size": (lambda x: x / (T + x.abs()), 4),
    "tanhshrink": (lambda x: x - tanh(x), 1),
    "snake": (lambda x: x + sin(T * x) ** 2 / T, 2),
    "two waves": (lambda x: sin(2 * x) * cos(x) - cos(2 * x) * sin(x), 1),
    "bell": (lambda x: sigmoid(x) * (1 - sigmoid(x)), math.sqrt(3) / 18),
    "swish": (lambda x: x * sigmoid(T * x), 1.09983932),
    "silu by exp": (lambda x: x / (1 + exp(-x)), 1.09983932),
    "mish by exp": (lambda x: x * tanh(log(1 + exp(x))), 1.08849816),
    "sigmoid by exp": (lambda x: exp(x) / (1 + exp(x)), 0.25),
    "log softplus": (lambda x: log(functional.softplus(x, 0.5)), 0.5),
    "log log sigmoid": (lambda x: log(-functional.logsigmoid(x)), 1),
    "log cosh": (lambda x: log(x.cosh()), 1),
    "gompertz": (lambda x: exp(-exp(-x)), 1 / math.e),
}


def network_of(fn, **options):
    return report_of(lipcheck.load(Lambda(fn), input_shape=(1, 3)).graph, observe=False, **options).network


@pytest.mark.parametrize("name", TRUTHS)
def test_the_bound_is_close_to_the_truth(name):
    fn, truth = TRUTHS[name]
    assert truth * (1 - 1e-7) <= network_of(fn).upper <= truth * 1.005


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sign() * relu(x.abs() + T - 0.5),
        lambda x: x * (x.abs() > T),
        lambda x: torch.where(x > T, x, x + 1e-9) * 1.0,
        lambda x: relu(x - 1) / x,
        lambda x: sin(x) / x,
        lambda x: x / x.sign(),
        lambda x: tanh(x) * (1 + tanh(x).sign().abs().log()),
        lambda x: relu(x - 5) * torch.where(x > 0, x / (x - 1), x).tanh(),
        lambda x: x * x * sigmoid(T * x),
        lambda x: x * sin(x),
        lambda x: tanh(sin(x * x)),
        lambda x: x.abs().sqrt() * exp(-x * x),
        lambda x: exp(-x * x) + 1e-30 * x * x,
        lambda x: tanh(1 / (x - 1e20)),
    ],
)
def test_jumps_poles_and_growth_stay_unbounded(fn):
    network = network_of(fn)
    assert network.status == "unbounded" and network.reasons


def test_a_range_counts_and_values_are_known():
    assert network_of(TRUTHS["bump"][0], input_range=(1, 2)).upper == pytest.approx(2 / math.e, rel=1e-3)
    # Each factor is at most 1 / sqrt(2 e), and has the slope 1.
    gated = network_of(lambda x: (y := x * exp(-x * x))[:, :1] * y[:, 1:2])
    assert gated.upper <= 2.01 / math.sqrt(2 * math.e)


def test_a_basis_on_copies_of_one_entry():
    hats = network_of(lambda x: relu(x[:, :1] - T) - relu(x[:, :1] - T - 1))
    assert hats.upper == pytest.approx(math.sqrt(3))


def shrinking(kind):
    return random_mlp(4, 8, 8, 3, activation=kind)


@pytest.mark.parametrize("options", [{}, {"norm": 1}, {"norm": "inf"}])
def test_a_network_gets_the_bound_of_its_twin_with_one_node(options):
    spelt = shrinking(lambda: Lambda(lambda x: relu(x - 0.5) - relu(-x - 0.5)))
    uppers = [lipcheck.estimate(m, **options).network.upper for m in (spelt, shrinking(nn.Softshrink))]
    assert uppers[0] <= uppers[1] * (1 + 1e-6)


@pytest.mark.parametrize("name", ["odd bump", "tanhshrink"])
def test_reports_certificates_cuts_and_radii(name, tmp_path):
    model, options = shrinking(lambda: Lambda(TRUTHS[name][0])), {"input_shape": (1, 4)}
    report = lipcheck.estimate(model, certificate=tmp_path / "proof.npz", **options)
    assert [row.name for row in report.layers if row.kind == "linear"] == ["0", "2", "4"]
    assert not any("very loose" in notice for notice in report.notices)
    assert lipcheck.verify(model, certificate=tmp_path / "proof.npz", **options).passed
    assert lipcheck.estimate(model, until="1", **options).network.upper <= 1.001 * report.layers[0].upper
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    result = lipcheck.certify(model, data=(x.numpy(), model(x).argmax(1).numpy()), radius=1e-4)
    assert result.certified_accuracy == 1


@pytest.mark.parametrize("name", ["wavelet", "shrinkage by sign", "over a root"])
def test_from_onnx(name, tmp_path):
    fn, truth = TRUTHS[name]
    torch.onnx.export(Lambda(fn).eval(), (torch.zeros(1, 3),), tmp_path / "f.onnx", dynamo=False)
    assert lipcheck.estimate(tmp_path / "f.onnx").network.upper == pytest.approx(truth, rel=1e-3)


@pytest.mark.parametrize("name", ["swish", "shrinkage by where"])
def test_at_any_size(name):
    fn = {
        "swish": lambda x: x * sigmoid(T[:, None] * x),
        "shrinkage by where": lambda x: torch.where(x.abs() > T[:, None], x - T[:, None] * x.sign(), 0.0),
    }[name]
    upper = lipcheck.estimate(Lambda(fn), input_shape=(1, 3, 8), any_size=True).network.upper
    assert upper == pytest.approx(TRUTHS[name][1], rel=1e-3)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x * exp(-((x + torch.full_like(x, n - 8.5)) ** 2)),
        lambda x, n: torch.where(x.abs() > T[:, None] * (n / 8), x - T[:, None] * x.sign(), 0.0),
        lambda x, n: torch.where(x.abs() > T[:, None], x.abs(), T[:, None] * (n / 8)),
    ],
    ids=["shift", "threshold", "side"],
)
def test_a_formula_that_changes_with_the_size_has_no_bound_at_any_size(fn):
    """Each is gentle at the size 8, and far steeper at 64."""
    x = torch.linspace(-70, 70, 100_001, dtype=torch.float64).expand(1, 3, -1)
    assert (fn(x, 64).diff() / x.diff()).abs().max() > 40
    assert lipcheck.estimate(Lambda(lambda x: fn(x, 8)), input_shape=(1, 3, 8)).network.upper < 2
    network = lipcheck.estimate(
        Lambda(lambda x: fn(x, x.shape[2])), input_shape=(1, 3, 8), any_size=True
    ).network
    assert network.status in ("unbounded", "unsupported")


mp = mpmath.MPContext()
mp.dps = 120


def _tame(fn):
    """Far past any float, mpmath would take for ever."""

    def tame(x):
        if abs(x) > 1e30:
            raise OverflowError
        return fn(x)

    return tame


_exp = _tame(mp.exp)
UNARY = [
    (relu, lambda x: max(x, 0)),
    (torch.abs, abs),
    (tanh, _tame(mp.tanh)),
    (sigmoid, lambda x: 1 / (1 + _exp(-x))),
    (exp, _exp),
    (sin, _tame(mp.sin)),
    (torch.atan, mp.atan),
    (torch.erf, _tame(mp.erf)),
    (torch.cosh, _tame(mp.cosh)),
    (torch.sinh, _tame(mp.sinh)),
    (torch.sign, mp.sign),
    (torch.square, lambda x: x * x),
    (functional.softplus, lambda x: mp.log1p(_exp(x))),
    (functional.silu, lambda x: x / (1 + _exp(-x))),
    (lambda x: x.clamp(-1, 0.5), lambda x: min(max(x, -1), 0.5)),
    (lambda x: exp(-x * x), lambda x: _exp(-x * x)),
    (lambda x: 1 / (1 + x.abs()), lambda x: 1 / (1 + abs(x))),
    (lambda x: log(1 + x.abs()), lambda x: mp.log1p(abs(x))),
    (lambda x: (1 + x * x).sqrt(), lambda x: mp.sqrt(1 + x * x)),
    (lambda x: (2 + x * x) ** -0.3, lambda x: (2 + x * x) ** -0.3),
]
BINARY = [
    *[(fn, fn) for fn in (lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b)] * 2,
    (lambda a, b: a / (1 + b * b),) * 2,
    (torch.maximum, max),
    (torch.minimum, min),
    (lambda a, b: torch.where(a > 0, a * b, 0.0), lambda a, b: a * b if a > 0 else 0),
]


def random_tree(rng, depth):
    """The function in torch on three entries, and in mpmath on the entry at a place."""
    if not depth:
        return (lambda x: x), (lambda x, _: x)
    (f, exact_f), kind = random_tree(rng, depth - 1), rng.random()
    if kind < 0.2:
        a, b = torch.tensor([[rng.choice([-3, -1, -0.3, 0, 0.5, 1, 2]) for _ in T] for _ in "ab"]).float()
        return (lambda x: a * f(x) + b), (lambda x, i: a[i].item() * exact_f(x, i) + b[i].item())
    if kind < 0.6:
        fn, exact_fn = rng.choice(UNARY)
        return (lambda x: fn(f(x))), (lambda x, i: exact_fn(exact_f(x, i)))
    (g, exact_g), (fn, exact_fn) = random_tree(rng, rng.randrange(depth)), rng.choice(BINARY)
    return (lambda x: fn(f(x), g(x))), (lambda x, i: exact_fn(exact_f(x, i), exact_g(x, i)))


@pytest.mark.parametrize("seed", seeds(30))
def test_every_value_and_secant_of_a_random_formula_is_enclosed(seed):
    rng = random.Random(seed)
    fn, exact_fn = random_tree(rng, rng.choice([2, 3, 4]))
    lo, hi = rng.choice([(-math.inf, math.inf)] * 3 + [(-2.0, 3.0), (0.5, math.inf), (-300.0, 100.0)])
    layerwise = layerwise_of(Lambda(fn), (1, 3), (lo, hi))
    layerwise = layerwise.grouped or layerwise
    last = layerwise.graph.nodes[-1]
    is_whole = last.op.label == "formula" and len(layerwise.graph.nodes) == 1
    slopes = last.op.slopes(layerwise.site(last)) if is_whole else Box.of(-math.inf, math.inf)
    upper = report_of(layerwise.graph, observe=False, input_range=(lo, hi)).network.upper
    ends = [
        end.expand(1, 3)[0].tolist() for b in (layerwise.boxes[last.output], slopes) for end in (b.lo, b.hi)
    ]
    starts = [rng.gauss(0, 2) for _ in range(60)] + [k / 2 - 1e-12 for k in range(-6, 7)]
    starts += [rng.choice([-1, 1]) * 10 ** rng.uniform(-3, 14) for _ in range(40)]
    for i, x in ((i, mp.mpf(x)) for i in range(3) for x in starts if lo <= x < hi - 1e-9):
        try:
            value, slope = (y := exact_fn(x, i)), (exact_fn(x + 2e-12, i) - y) / 2e-12
        except OverflowError:
            continue
        spare = 1e-80 * (1 + abs(value))
        assert ends[0][i] - spare <= value <= ends[1][i] + spare
        assert ends[2][i] - spare <= slope <= ends[3][i] + spare and abs(slope) <= upper + spare


@pytest.mark.parametrize(
    ("curve", "exact_fn"),
    [
        (activations.EXP, mp.exp),
        (activations.TANH, mp.tanh),
        (activations.ERF, mp.erf),
        (activations.ATAN, mp.atan),
        (activations.ASINH, mp.asinh),
        (activations.SOFTSIGN, lambda x: x / (1 + abs(x))),
        (activations.SILU, lambda x: x / (1 + mp.exp(-x))),
        (activations.GELU, lambda x: x * mp.ncdf(x)),
        (activations.GELU_TANH, lambda x: x / (1 + mp.exp(-mp.sqrt(8 / mp.pi) * (x + 0.044715 * x**3)))),
        (activations.MISH, lambda x: x * mp.tanh(mp.log1p(mp.exp(x)))),
    ],
)
def test_curves_fade_as_fast_as_is_claimed(curve, exact_fn):
    n, vanishes = fading(curve)
    for x in (sign * mp.mpf(n) * 1.5**k for k in range(10) for sign in ([-1] if vanishes else [-1, 1])):
        assert max(abs(mp.diff(exact_fn, x)), abs(exact_fn(x)) * vanishes) <= (n / abs(x)) ** n
