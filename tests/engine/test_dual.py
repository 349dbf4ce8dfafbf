"""The dual on l2 balls, beside the lowest margins that a descent on the module itself finds."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import lipcheck
from lipcheck import budget
from lipcheck.graph.box import Box
from lipcheck.graph.op import Near
from lipcheck.measurement.certifier import certifier_of
from lipcheck.ops import UnitLength
from lipcheck.ops.normalization import Standardize
from lipcheck.options.settings import Settings
from lipcheck.progress import listen
from lipcheck.proof.engine.dual import dual, read_from
from lipcheck.proof.engine.spheres import Spheres
from lipcheck.proof.questions.round_margins import RoundMargins, RoundShortfall
from lipcheck.search.robustness.block import Block
from lipcheck.search.robustness.dual import round_tree, tuned
from tests.models import Lambda, linear_of
from tests.seeds import seeds


def group_sort(x):
    return x.unflatten(1, (-1, 2)).sort(2).values.flatten(1, 2)


def normalised_batch():
    layer = nn.BatchNorm2d(4)
    layer.running_var.uniform_(0.3, 3), layer.running_mean.normal_(), layer.weight.data.normal_()
    return layer


MIDDLES = {
    "relu": nn.ReLU,
    "relu6": lambda: Lambda(lambda x: functional.relu6(8 * x) / 8),
    "leaky": lambda: nn.LeakyReLU(-0.3),
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "hardswish": nn.Hardswish,
    "batch norm": lambda: nn.Sequential(normalised_batch(), nn.ReLU()),
    "skip": lambda: Lambda(lambda x, conv: x + conv(x.relu()), nn.Conv2d(4, 4, 3, padding=1)),
    "concat": lambda: Lambda(lambda x: torch.cat([x[:, :2].relu(), x[:, 2:].tanh()], 1)),
    "max pool": lambda: nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2)),
    "odd max pool": lambda: nn.Sequential(nn.MaxPool2d(3), nn.Upsample(scale_factor=4)),
    "padded max pool": lambda: nn.MaxPool2d(3, 1, 1),
    "average pool": lambda: nn.Sequential(nn.ReLU(), nn.AvgPool2d(3, 1, 1)),
    "group sort": lambda: Lambda(group_sort),
    "full sort": lambda: Lambda(lambda x: x.sort(1, descending=True).values),
    "layer norm": lambda: nn.LayerNorm([4, 4, 4]),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "rms norm": lambda: nn.RMSNorm([4, 4, 4], eps=1e-6),
    "normalize": lambda: Lambda(lambda x: 4 * functional.normalize(x.flatten(1)).view_as(x)),
    "softmax": lambda: Lambda(lambda x: 4 * x.softmax(1)),
    "gate": lambda: Lambda(lambda x: x.tanh() * x.flip(1).sigmoid()),
}


def network(middle, seed=0):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(1, 4, 3, padding=1), MIDDLES[middle](), nn.Flatten(), nn.Linear(64, 12), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(12, 3)).double().eval()


def posed(model, x, radius, **options):
    """The margin of class 0 over class 1, with a room of 1."""
    labels = torch.zeros(len(x), dtype=torch.int64)
    loaded = lipcheck.load(model, input_shape=(1, *x.shape[1:]))
    certifier = certifier_of(loaded, Settings.of(**options), x[:, None], labels)
    block = Block(certifier, x.flatten(1), labels, radius)
    list(block.start(lambda: False))
    regions = block.radii.regions(torch.arange(len(x)), torch.full((len(x),), radius).double(), "cpu")
    rows = torch.tensor([[1.0, -1.0, 0.0]]).double().expand(len(x), -1)
    return RoundMargins(Spheres(certifier.rounds.program, regions), rows, torch.ones_like(rows[:, :1]))


def largest_fall(model, x, radius, limits=(-math.inf, math.inf)):
    def margin(points):
        return -model(points)[:, :2].diff()[:, 0]

    move, fall = torch.zeros_like(x), torch.zeros(len(x)).double()
    for step in range(30):
        with torch.enable_grad():
            there = margin(x + move.requires_grad_())
            (slope,) = torch.autograd.grad(there.sum(), move)
        fall = fall.maximum(margin(x) - there.detach())
        move = move.detach() - radius / (1 + step / 4) * functional.normalize(slope.flatten(1)).view_as(x)
        move = (x + move.renorm(2, 0, radius * (1 - 1e-6))).clamp(*limits) - x
    return fall


def proved_fall(margins, free):
    found = dual(margins.spheres, margins.rows, read_from(margins.spheres.program, free))
    return (margins.shortfall(found) + margins.room)[:, 0]


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    monkeypatch.setattr(budget, "TINY_CONVOLUTION", 0)
    monkeypatch.setattr(budget, "ELLIPSOID_QUICK_WORK", 0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("middle", MIDDLES)
def test_no_margin_falls_further_than_is_proved_and_a_small_ball_loses_little(middle, seed):
    model = network(middle, seed)
    x = torch.randn(3, 1, 4, 4).double()
    for radius, loss in ((0.005, 1.4), (0.5, math.inf)):
        margins, seen = posed(model, x, radius), largest_fall(model, x, radius)
        free = tuned(RoundMargins(margins.spheres, margins.rows, 0.99 * seen[:, None]), 25)
        assert (seen <= (proved := proved_fall(margins, free))).all() and proved.isfinite().all()
        assert middle in ("softmax", "gate", "padded max pool") or (proved / seen).median() < loss
        for noise in (0.1, 10):
            assert (seen <= proved_fall(margins, free + noise * torch.randn_like(free))).all()


@pytest.mark.parametrize("middle", ["relu", "group sort", "layer norm", "softmax"])
def test_a_share_of_the_radius_holds(middle):
    model = network(middle)
    x = torch.randn(1, 1, 4, 4).double()
    whole = posed(model, x, 0.4)
    margins = RoundMargins(whole.spheres, whole.rows, largest_fall(model, x, 0.2)[:, None])
    assert 0.02 < margins.share_of_radius(tuned(margins, 30, aims=torch.ones(1))).item() <= 0.5


def test_the_box_around_a_ball_counts():
    model, x = network("relu"), torch.rand(3, 1, 4, 4).round().double()
    clipped, whole = posed(model, x, 0.5, input_range=(0, 1)), posed(model, x, 0.5)
    seen = largest_fall(model, x, 0.5, (0, 1))
    free = tuned(RoundMargins(clipped.spheres, clipped.rows, seen[:, None]), 30)
    assert (seen <= proved_fall(clipped, free)).all()
    assert (proved_fall(clipped, free) < proved_fall(whole, free)).all()


def test_a_tree_proves_what_the_dual_cannot_and_no_more():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(2, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3)).double()
    x = 0.1 * torch.randn(1, 2).double()
    starts = x + torch.randn(20_000, 2).double().renorm(2, 0, 1.0)
    whole, seen = posed(model, x, 1.0), (model(starts) - model(x))[:, :2].diff().amax(0, keepdim=True)
    free = tuned(RoundMargins(whole.spheres, whole.rows, seen), 100)
    alone = proved_fall(whole, free)[:, None]
    assert alone > 1.02 * seen
    for room, is_proved in ((seen.lerp(alone, 0.5), True), (0.999 * seen, False)):
        question = RoundShortfall(RoundMargins(whole.spheres, whole.rows, room))
        assert bool(round_tree(question, free, 5e9)) == is_proved


@pytest.mark.parametrize(
    "op", [Standardize((1,), 1e-3, True, "n"), Standardize((1,), 0.0, False, "n"), UnitLength((1,), 1e-9)]
)
def test_a_normalisation_stays_within_its_expansion(op):
    torch.manual_seed(0)
    x, d, c = torch.randn(3, 4000, 1, 3).double()
    d = 0.05 * functional.normalize(d, dim=2) * x.std(2, keepdim=True)
    found = op.expansion(Near(Box(x, x), d.norm(dim=2, keepdim=True)))
    change = torch.vmap(op.run)(x + d) - torch.vmap(op.run)(x)
    rest = (c * change).sum(2) - (found.adjoint(c.flatten(1)) * d.flatten(1)).sum(1, keepdim=True)
    assert 0.8 < (rest.abs() / found.bend(c.flatten(1)) / d.square().sum(2)).max() <= 1
    assert 0.9 < (change.norm(dim=2) / found.gain / d.norm(dim=2)).max() <= 1


@pytest.mark.parametrize(
    "before", [nn.Identity(), linear_of(2 * torch.eye(48))], ids=["at once", "after a layer"]
)
def test_the_local_bound_of_a_normalisation_follows_the_ball(before):
    torch.manual_seed(0)
    x, scale = torch.randn(1, 48), before(torch.ones(48))[0].item()
    truth = scale * ((scale * (x.double().std(correction=0) - 1 / math.sqrt(48))) ** 2 + 1e-5) ** -0.5
    model = nn.Sequential(before, nn.LayerNorm(48))
    upper = lipcheck.estimate(model, input_shape=(1, 48), around=x, within=1).network.upper
    assert truth <= upper <= 1.01 * truth
    assert lipcheck.estimate(model, input_shape=(1, 48), around=x, within=8).network.upper > 300


@pytest.mark.parametrize("norm", [nn.LayerNorm(32, elementwise_affine=False), Lambda(functional.normalize)])
def test_radii_through_a_normalisation_come_near_the_linear_classifier_s(norm):
    torch.manual_seed(0)
    embed, head = torch.linalg.qr(torch.randn(32, 8)).Q, torch.randn(3, 32)
    model, x = nn.Sequential(linear_of(embed), norm, linear_of(head)), torch.randn(12, 8)
    rows = (head @ (embed - embed.mean(0) * isinstance(norm, nn.LayerNorm))).double()
    y = (x.double() @ rows.T).argmax(1)
    normals = rows[y][:, None] - rows
    truth = ((normals @ x.double()[..., None])[..., 0] / normals.norm(dim=2)).nan_to_num(math.inf).amin(1)
    shares = torch.tensor(lipcheck.certify(model, data=(x, y), radius=0.05).radii) / truth
    assert shares.max() <= 1 and shares.median() > 0.25 and shares.min() > 0


@pytest.mark.parametrize("scale", [1 / 16, [0.5, 2.0, 0.1]])
@pytest.mark.parametrize("norm", [2, "inf"])
def test_radii_and_flips_in_the_sensor_s_units(scale, norm, tmp_path):
    torch.manual_seed(0)
    weight, x = torch.randn(2, 12), torch.randn(10, 3, 2, 2)
    model = nn.Sequential(nn.Flatten(), linear_of(weight))
    units = torch.tensor(scale).view(-1, 1, 1).expand(3, 2, 2)
    y, gap = model(x).argmax(1), (weight[0] - weight[1]).double()
    truth = (x.flatten(1).double() @ gap).abs() / (gap * units.flatten()).norm(2 if norm == 2 else 1)
    radius, file = truth.sort().values[4:6].mean().item(), tmp_path / "w.npz"
    result = lipcheck.certify(
        model,
        data=(x, y),
        radius=radius,
        input_scale=scale,
        input_shape=(1, 3, 2, 2),
        norm=norm,
        witness=file,
    )
    shares = torch.tensor(result.radii) / truth
    assert (
        0.98 < shares.min() <= shares.max() <= 1
        and result.certified_accuracy == result.attacked_accuracy == 0.5
    )
    flips, index = (torch.tensor(np.load(file)[name]) for name in ("x", "index"))
    assert (model(flips.float()).argmax(1) != y[index]).all() and torch.equal(flips, flips.float().double())
    assert ((flips - x[index]) / units).flatten(1).norm(float(norm), 1).max() <= radius


def test_each_stage_reaches_every_sample_before_the_next_begins(samples, monkeypatch):
    monkeypatch.setattr(budget, "MOST_SAMPLES", 8)
    digits, heard = np.load(samples / "digits.npz"), []
    with listen(lambda task, done, total, detail: heard.append((task, detail))):
        result = lipcheck.certify(samples / "mlp.onnx", data=(digits["x"][:24], digits["y"][:24]), radius=0.2)
    tasks = [task for task, detail in heard if detail.endswith("certified")]
    assert tasks == sorted(tasks, key=tasks.index) and tasks.count("Bounding margins") == 3
    assert heard[-1][1] == f"{result.certified_accuracy:.1%} certified"


def test_a_clock_that_has_run_out_leaves_the_predictions_and_true_radii(samples, monkeypatch):
    digits = np.load(samples / "digits.npz")
    arguments = {"data": (digits["x"][:24], digits["y"][:24]), "radius": 0.05}
    whole = lipcheck.certify(samples / "mlp.onnx", **arguments)
    for grace, has_radii in ((100, True), (-1, False)):
        monkeypatch.setattr(budget, "MOST_RADII_GRACE", grace)
        cut = lipcheck.certify(samples / "mlp.onnx", timeout=1e-9, **arguments)
        assert cut.predictions == whole.predictions and any("time ran out" in each for each in cut.notices)
        assert (max(cut.radii) > 0) == has_radii and (np.array(cut.radii) <= whole.attack_radii).all()


def test_a_scale_that_fits_two_axes_is_refused():
    linear = nn.Linear(4, 1)
    linear.weight.data, linear.bias.data = torch.tensor([[0.0, 1.0, 0.0, 0.0]]), torch.ones(1)
    model, data = nn.Sequential(nn.Flatten(), linear), (torch.zeros(1, 2, 2), torch.ones(1).long())

    def radius(scale):
        return lipcheck.certify(model, data=data, radius=0.1, input_scale=scale, input_shape=(1, 2, 2)).radii[
            0
        ]

    with pytest.raises(lipcheck.SettingError, match="both the channels and the last axis"):
        radius([1.0, 4.0])
    assert radius([[1.0], [4.0]]) == pytest.approx(1, rel=1e-3)
    assert radius([[1.0, 4.0]]) == pytest.approx(0.25, rel=1e-3)
