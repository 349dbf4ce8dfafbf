"""Radii, predictions and flips, beside the model as torch or onnxruntime runs it."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import lipcheck
from lipcheck import deadline
from tests.loops import Body
from tests.models import Lambda, linear_of, random_mlp

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
LEADS = torch.tensor([1e-7, 1e-5, 1e-3, 0.02, 0.3, 2.0], dtype=torch.float64)
NEAR_THE_DIAGONAL = torch.cat(
    [torch.stack([torch.full_like(LEADS, level), level + LEADS], 1) for level in (-12.0, 0.3, 4.0)]
)
"""Class 1 leads in all of them, so any tie goes against it."""


def classes(outputs, threshold=0.0):
    return outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > threshold).long()


@torch.no_grad()
def assert_true_of(run, result, x, order=2):
    """On the rim of each ball and inside it. `run` rounds its points, and gives their classes."""
    angles = torch.linspace(0, math.tau, 65, dtype=torch.float64)
    rim = torch.stack([angles.cos(), angles.sin()], 1)
    ball = torch.cat([share * rim / rim.norm(order, 1, keepdim=True) for share in (0, 0.5, 0.99, 1)])
    assert list(result.predictions) == run(x).tolist() and max(result.radii) > 0
    for sample, label, radius in zip(x, result.labels, result.radii, strict=True):
        assert radius == 0 or (run(sample + radius * ball) == label).all()


def shifted_batch_norm():
    layer = nn.BatchNorm1d(2)
    layer.running_mean.fill_(1e5)
    return nn.Sequential(Lambda(lambda x: x + 1e5), layer)


STEPS = {
    "nothing": (BRAIN, nn.Identity),
    "float64": (torch.float64, lambda: Lambda(lambda z: z + 1e14 - 1e14)),
    "tanh": (SINGLE, nn.Tanh),
    "sigmoid": (HALF, nn.Sigmoid),
    "softmax": (BRAIN, lambda: nn.Softmax(1)),
    "log_softmax": (HALF, lambda: nn.LogSoftmax(1)),
    "tanh_and_softmax": (SINGLE, lambda: nn.Sequential(nn.Tanh(), nn.Softmax(1))),
    "softmax_and_sigmoid": (BRAIN, lambda: nn.Sequential(nn.Softmax(1), nn.Sigmoid())),
    "tanh_and_scale": (HALF, lambda: Lambda(lambda z: 3 * z.tanh())),
    "softplus": (BRAIN, nn.Softplus),
    "offset": (SINGLE, lambda: Lambda(lambda z: z + 1e6 - 1e6)),
    "offset_in_a_switch": (SINGLE, lambda: Lambda(lambda z: torch.where(z > 0, z + 2**9 - 2**9, z / 2))),
    "batch_norm": (SINGLE, shifted_batch_norm),
    "residual": (SINGLE, lambda: Lambda(lambda z: z + (big := 1e5 * z.sum(1, True)) - big)),
    "overflow": (HALF, lambda: Lambda(lambda z: z * 16384 / 16384)),
    "underflow": (HALF, lambda: Lambda(lambda z: z * 2**-12 * 2**-10 * 2**10)),
    "cast_inside": (SINGLE, lambda: Lambda(lambda z: z.bfloat16().float() * 2)),
    "cast_at_the_end": (SINGLE, lambda: Lambda(lambda z: z.half())),
    "cast_after_softmax": (SINGLE, lambda: Lambda(lambda z: z.softmax(1).bfloat16())),
    "cast_of_one_branch": (SINGLE, lambda: Lambda(lambda z: z + 50 * (z.half().float() - z))),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_radius_holds_as_torch_runs_the_model(name):
    (dtype, step), order = STEPS[name], (2, math.inf, 1)[list(STEPS).index(name) % 3]
    model, x = nn.Sequential(linear_of(torch.eye(2)), step()).to(dtype).eval(), NEAR_THE_DIAGONAL
    result = lipcheck.certify(model, data=(x, [1] * len(x)), radius=0.01, norm=order, input_shape=(1, 2))
    assert_true_of(lambda points: classes(model(points.to(dtype))), result, x, order)
    assert result.accuracy < 1, "rounding changes no prediction here, so the case shows nothing"


@pytest.mark.parametrize("head", [torch.sigmoid, lambda z: (z.tanh() + 1) / 2])
def test_a_probability_can_round_to_its_threshold(head):
    model, x = Lambda(lambda x, f: head(f(x)), linear_of([[-0.01, 0.01]])).bfloat16(), NEAR_THE_DIAGONAL[6:]
    result = lipcheck.certify(model, data=(x * 4, [1] * len(x)), radius=0.01)
    assert_true_of(lambda points: classes(model(points.bfloat16()), 0.5), result, x * 4)


@pytest.mark.parametrize(("dtype", "order"), [(BRAIN, 2), (HALF, math.inf), (BRAIN, 1)])
def test_local_bounds_and_flips_hold_in_a_narrow_dtype(dtype, order, tmp_path):
    model = random_mlp(2, 12, 12, 3, seed=4)
    for layer in model[::2]:
        layer.weight.data *= 4
    model, x = model.to(dtype), torch.randn(12, 2, dtype=torch.float64, generator=torch.manual_seed(0))
    x, file = x.clamp(-1.1, 1.1), tmp_path / "flips.npz"
    options = {"radius": 0.3, "norm": order, "input_range": (-1.1, 1.1), "witness": file}
    result = lipcheck.certify(model, data=(x, y := classes(model(x.to(dtype)))), **options)
    assert_true_of(lambda points: classes(model(points.clamp(-1.1, 1.1).to(dtype))), result, x, order)
    points, rows = (torch.tensor(np.load(file)[name]) for name in ("x", "index"))
    assert len(rows) and torch.equal(points.to(dtype).double(), points) and points.abs().max() <= 1.1
    assert (points - x[rows]).norm(order, 1).max() <= 0.3
    assert (classes(model(points.to(dtype))) != y[rows]).all()


def test_a_node_that_can_overflow_is_named():
    model = nn.Sequential(linear_of(torch.eye(2)), Lambda(lambda z: z * 1024)).half()
    result = lipcheck.certify(model, data=([[70.0, 1.0]], [0]), radius=0.1)
    assert result.radii == (0,) and "(scale) has no bound" in result.notices[-1]


@pytest.mark.filterwarnings("ignore")
def test_a_solver_that_stops_early_is_refused():
    layer = lipcheck.nn.FixedPoint(lambda z, x: 0.9 * z + x, solver="iterate", max_iter=3, strict=False)
    with pytest.raises(lipcheck.LipcheckError, match="stops before its tolerance"):
        lipcheck.certify(layer, data=([[1.0, 0.0]], [0]), radius=0.1, input_shape=(1, 2))


def test_a_module_in_training_mode_is_refused():
    with pytest.raises(lipcheck.LipcheckError, match="training mode"):
        lipcheck.certify(nn.Sequential(nn.Linear(2, 2), nn.Dropout()), data=([[1.0, 0.0]], [0]), radius=0.1)


def test_a_flip_that_a_tie_undoes_is_no_flip():
    """Both outputs are 1 within the radius, so the first class keeps winning."""
    model = nn.Sequential(linear_of(torch.eye(2)), nn.Tanh())
    result = lipcheck.certify(model, data=([[20.1, 20.0]], [0]), radius=1)
    assert result.attacked_accuracy == 1 and result.radii == (0,)


def test_a_submodule_is_run_as_far_as_until():
    model = nn.Sequential(linear_of(torch.eye(2)), nn.Tanh(), Lambda(lambda z: z.argmax(1))).half()
    x = NEAR_THE_DIAGONAL
    result = lipcheck.certify(model, data=(x, [1] * len(x)), radius=0.01, until="1")
    assert_true_of(lambda points: model(points.half()), result, x)


def onnx_file(folder, dtype, nodes, **constants):
    def value(name, kind):
        return helper.make_tensor_value_info(name, kind, [None, 2] if name == "x" else None)

    stored = [numpy_helper.from_array(np.array(c, dtype), name) for name, c in constants.items()]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    made = [helper.make_node(op, inputs.split(), [output], **rest) for op, inputs, output, rest in nodes]
    last = TensorProto.INT64 if nodes[-1][0] == "ArgMax" else kind
    graph = helper.make_graph(made, "g", [value("x", kind)], [value("y", last)], stored)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, path := folder / "model.onnx")
    return path


TO_HALF, TO_SINGLE = {"to": TensorProto.FLOAT16}, {"to": TensorProto.FLOAT}
FILES = {
    "tanh": (np.float32, [("Tanh", "x", "y", {})]),
    "sigmoid": (np.float16, [("Sigmoid", "x", "y", {})]),
    "casts": (np.float32, [("Cast", "x", "h", TO_HALF), ("Cast", "h", "y", TO_SINGLE)]),
    "offset": (np.float32, [("Add", "x big", "a", {}), ("Sub", "a big", "y", {})]),
    "until": (np.float16, [("Softmax", "x", "p", {}), ("ArgMax", "p", "y", {"axis": 1})]),
    "constants": (
        np.float32,
        [("Add", "small big", "a", {}), ("Sub", "a big", "b", {}), ("Add", "x b", "y", {})],
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_radius_holds_as_onnxruntime_runs_the_file(name, tmp_path):
    (dtype, nodes), x = FILES[name], NEAR_THE_DIAGONAL
    path = onnx_file(tmp_path, dtype, nodes, big=4096, small=[0, 1e-4])
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options)

    def run(points):
        outputs = torch.tensor(session.run(None, {"x": points.numpy().astype(dtype)})[0])
        return outputs[:, 0] if name == "until" else classes(outputs)

    until = "p" if name == "until" else None
    assert_true_of(run, lipcheck.certify(path, data=(x, [1] * len(x)), radius=0.01, until=until), x)


def test_a_file_of_matrices_runs_in_their_dtype(tmp_path):
    eye, x = np.eye(2, dtype=np.float16), NEAR_THE_DIAGONAL
    np.savez(path := tmp_path / "w.npz", w1=eye, b1=eye[0] * 0 + 64, w2=eye, b2=eye[0] * 0 - 64)
    result = lipcheck.certify(path, arch="chain:relu", data=(x, [1] * len(x)), radius=0.01)
    assert_true_of(lambda points: classes(points.half() + 64 - 64), result, x)
    assert any("float16" in each for each in result.assumptions)


@pytest.mark.slow
def test_a_deep_network_loses_little_to_float32():
    model, x = random_mlp(8, *[32] * 14, 3), torch.randn(2, 8, generator=torch.manual_seed(0))
    for layer in model[::2]:
        layer.weight.data *= 2.5
    options = {"data": (x, model(x).argmax(1)), "radius": 0.01}
    single, double = (lipcheck.certify(model.to(dtype), **options).radii for dtype in (SINGLE, torch.float64))
    assert single == pytest.approx(double, rel=0.05) and min(single) > 0


def test_no_neuron_is_split_for_a_margin_that_ties_take(monkeypatch):
    monkeypatch.setattr("lipcheck.search.robustness.local.margin_tree", None)
    model = nn.Sequential(nn.ReLU(), linear_of([[1, 1], [0, 0]], [20, 15]), nn.Tanh())
    result = lipcheck.certify(model, data=([[0.0, 0.0]], [0]), radius=1, tight=True)
    assert result.radii == (0,) and result.attacked_accuracy == 1


def test_when_the_time_is_up_every_sample_keeps_its_global_radius(monkeypatch):
    model, x = random_mlp(2, 12, 3), torch.randn(5, 2, generator=torch.manual_seed(0))
    options = {"data": (x, model(x).argmax(1)), "radius": 0.5}
    whole = lipcheck.certify(model, timeout=1e6, **options)
    monkeypatch.setattr(deadline, "remaining", lambda: 0)
    cut = lipcheck.certify(model, timeout=1e6, tight=True, **options)
    assert all(0 < less < more for less, more in zip(cut.radii, whole.radii, strict=True))
    assert cut.attacked_accuracy == cut.accuracy == 1 and "time ran out" in cut.notices[-1]
    assert not whole.notices


@pytest.mark.parametrize(("shape", "message"), [((9, 3), "Each sample"), ((8, 2), "y must")])
def test_data_is_checked_before_it_is_widened(shape, message, tmp_path, monkeypatch):
    monkeypatch.setattr("lipcheck.options.samples._widened", None)
    np.savez(file := tmp_path / "data.npz", x=np.zeros(shape, np.int8), y=np.zeros(9, np.int8))
    with pytest.raises(lipcheck.LipcheckError, match=message):
        lipcheck.certify(linear_of(torch.eye(2)), data=file, radius=0.1)


class Gain(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.gain, self.layer = nn.Parameter(torch.tensor(2.0, dtype=dtype)), linear_of(torch.eye(2))

    def forward(self, x):
        return self.gain * self.layer(x) + 1000


@pytest.mark.parametrize("dtype", [torch.float64, HALF])
def test_a_scalar_does_not_decide_the_dtype(dtype, tmp_path):
    model, x = Gain(dtype), NEAR_THE_DIAGONAL
    torch.save(model.state_dict(), tmp_path / "m.pt")
    for source, options in ((model, {}), (tmp_path / "m.pt", {"arch": f"{__name__}:Gain"})):
        result = lipcheck.certify(source, data=(x, torch.ones(len(x)).long()), radius=0.1, **options)
        assert_true_of(lambda points: classes(model(points.float())), result, x)


@pytest.mark.parametrize("feedback", [0.1, -2.0])
@pytest.mark.parametrize(
    ("step", "edge"),
    [(lambda x: x.bfloat16().float(), 1.001), (lambda x: x.sign() * ((x.abs() + 1e3) - 1e3), 1.00014)],
    ids=["cast", "formula"],
)
def test_a_radius_allows_for_what_is_rounded_inside_a_fixed_point(step, edge, feedback):
    scores = linear_of([[1.0, 0], [-1, 0]], [-edge, edge])
    model = lipcheck.nn.FixedPoint(Body(lambda z, x, scores: feedback * z + scores(step(x)), scores)).eval()
    x = torch.tensor([[1.1, 0.0]], dtype=torch.float64)
    result = lipcheck.certify(model, data=(x, torch.tensor([0])), radius=0.005, input_shape=(1, 2))
    assert_true_of(lambda points: classes(model(points.float())), result, x)
    assert classes(model(x.float() - torch.tensor([result.radii[0] * 0.99999, 0]))) == 0


def test_a_radius_is_for_the_constants_that_onnxruntime_computes(tmp_path):
    stored = {"a": [[1, 1, 1]], "b": [[1e3, 0], [3e-5, 0], [-1e3, 0]], "w": [[1, -1], [0, 0]]}
    steps = (("MatMul", "ab", "c"), ("MatMul", "xw", "u"), ("Add", "uc", "y"))
    graph = helper.make_graph(
        [helper.make_node(op, list(inputs), [output]) for op, inputs, output in steps],
        "cancelling",
        *([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 2])] for name in "xy"),
        [numpy_helper.from_array(np.float32(value), name) for name, value in stored.items()],
    )
    path = tmp_path / "m.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    (radius,) = lipcheck.certify(path, data=(torch.tensor([[0.01, 0]]), torch.tensor([0])), radius=0.02).radii
    (scores,) = onnxruntime.InferenceSession(path).run(None, {"x": np.float32([[0.01 - radius, 0]])})
    assert radius > 0.009 and scores.argmax() == 0
