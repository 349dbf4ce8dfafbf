"""Each version and attribute of the operators, against onnxruntime and its Jacobian."""

import itertools
import math
import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, defs, helper

import lipcheck
from lipcheck.formats.onnx import converters
from lipcheck.formats.onnx.operators import REVIEWED_OPSETS
from lipcheck.formats.onnx.runtime import runner_for
from lipcheck.formats.onnx.step import CONVERTERS
from tests.onnx.building import assert_reads_like_runtime, model_of, node, save, weights
from tests.seeds import seeds

SEEDS = seeds(4)
IMAGE, CUBE = [1, 2, 4, 5], [2, 3, 4]
STATISTICS = {"g": weights(2), "b": weights(2, seed=1), "m": weights(2, seed=2), "v": [0.5, 0.02]}
PER_ENTRY = {name: np.abs(weights(2, 4, 5, seed=seed)) + 0.1 for seed, name in enumerate("gbmv")}
ML = {"domain": "ai.onnx.ml"}

# The opset, the node, the shape of x, and the stored tensors.
FORMS = [
    (7, node("Softmax"), CUBE, {}),
    (12, node("LogSoftmax", axis=-2), CUBE, {}),
    (13, node("Softmax"), CUBE, {}),
    (13, node("LogSoftmax", axis=1), CUBE, {}),
    (7, node("Clip", min=-0.5), CUBE, {}),
    (11, node("Clip", "x,,hi"), CUBE, {"hi": 0.3}),
    (13, node("Clip", "x,lo,hi"), CUBE, {"lo": 1.0, "hi": -1.0}),
    (7, node("Selu"), CUBE, {}),
    (7, node("Selu", alpha=0.3, gamma=-2.0), CUBE, {}),
    (7, node("Elu", alpha=-3.0), CUBE, {}),
    (7, node("LeakyRelu", alpha=-2.5), CUBE, {}),
    (7, node("HardSigmoid"), CUBE, {}),
    (7, node("HardSigmoid", alpha=-4.0, beta=0.1), CUBE, {}),
    (12, node("Celu", alpha=0.3), CUBE, {}),
    (9, node("Shrink", bias=0.5), CUBE, {}),
    (20, node("Gelu", approximate="tanh"), CUBE, {}),
    (9, node("PRelu", "x,s"), CUBE, {"s": [[3.0], [-2.0], [0.1]]}),
    (9, node("PRelu", "x,s"), [1, 4, 4], {"s": [3.0, -2.0, 0.1, 1.0]}),
    (
        7,
        node("Gemm", "x,w,c", alpha=5.0, beta=0.5, transA=1),
        [3, 2],
        {"w": weights(3, 4), "c": weights(2, 1)},
    ),
    (11, node("Gemm", "w,x", alpha=-2.0, transB=1), [3, 2], {"w": weights(4, 2)}),
    (13, node("Gemm", "a,w,x", beta=3.0), [4], {"a": weights(2, 3), "w": weights(3, 4)}),
    (9, node("MatMul", "w,x"), [4], {"w": weights(2, 3, 4)}),
    (9, node("MatMul", "x,w"), [3, 4], {"w": weights(2, 4, 5)}),
    (12, node("Einsum", "x,w", equation="...ij,kj"), CUBE, {"w": weights(5, 4)}),
    (12, node("Einsum", "x,w", equation="bii,b->i"), [2, 3, 3], {"w": weights(2)}),
    (7, node("Add", "x,c"), [1], {"c": weights(4, 4)}),
    (7, node("Sub", "c,x"), [3, 1], {"c": weights(4)}),
    (7, node("Div", "x,c"), [2], {"c": [0.225, -7.0]}),
    (8, node("Mean", "x,x,c"), [3], {"c": weights(2, 3)}),
    (8, node("Max", "x,c,x"), [3], {"c": weights(2, 3)}),
    (9, node("Where", "m,x,c"), [3], {"m": [[True], [False], [True]], "c": 2.0}),
    (7, node("BatchNormalization", "x,g,b,m,v", spatial=0), IMAGE, PER_ENTRY),
    (9, node("BatchNormalization", "x,g,b,m,v", epsilon=0.1), IMAGE, STATISTICS),
    (15, node("BatchNormalization", "x,g,b,m,v"), [3, 2], STATISTICS),
    (7, node("InstanceNormalization", "x,g,b", epsilon=0.5), IMAGE, STATISTICS),
    (21, node("GroupNormalization", "x,g,b", num_groups=1), IMAGE, STATISTICS),
    (17, node("LayerNormalization", "x,g", axis=1), CUBE, {"g": weights(3, 4)}),
    (23, node("RMSNormalization", "x,g", epsilon=0.1), CUBE, {"g": weights(4)}),
    (7, node("Dropout", ratio=0.9), CUBE, {}),
    (13, node("Dropout", "x,r,t"), CUBE, {"r": 0.5, "t": False}),
    (7, node("Pad", pads=[0, 1, 2, 0, 0, 1], value=3.0), CUBE, {}),
    (7, node("Pad", pads=[0, 2, 1, 0, 2, 3], mode="reflect"), CUBE, {}),
    (11, node("Pad", "x,p", mode="edge"), CUBE, {"p": [0, 2, -1, 0, 1, 3]}),
    (19, node("Pad", "x,p,,a", mode="wrap"), CUBE, {"p": [1, 3], "a": [-1]}),
    (9, node("Slice", starts=[1, -3], ends=[99, -1]), CUBE, {}),
    (10, node("Slice", "x,s,e,a,t"), CUBE, {"s": [-1, 9], "e": [-(2**63), 0], "a": [1, 2], "t": [-1, -2]}),
    (7, node("Split", outputs="y,z", axis=2, split=[1, 3]), CUBE, {}),
    (18, node("Split", outputs="y,z", axis=1, num_outputs=2), CUBE, {}),
    (7, node("Squeeze"), [1, 3, 1], {}),
    (13, node("Squeeze", "x,a"), [1, 3, 1], {"a": [-1]}),
    (11, node("Unsqueeze", axes=[-1, 0]), CUBE, {}),
    (7, node("Reshape", "x,s"), CUBE, {"s": [0, -1]}),
    (11, node("Flatten", axis=-1), CUBE, {}),
    (7, node("Transpose"), CUBE, {}),
    (7, node("Tile", "x,r"), [2, 3], {"r": [2, 3]}),
    (8, node("Expand", "x,s"), [3, 1], {"s": [2, 1, 4]}),
    (11, node("Concat", "x,c,x", axis=-1), [2, 2], {"c": weights(2, 1)}),
    (11, node("Gather", "x,i", axis=1), CUBE, {"i": [[0, -1], [2, 2]]}),
    (12, node("GatherND", "x,i", batch_dims=1), CUBE, {"i": [[[1], [1]], [[0], [-1]]]}),
    (16, node("ScatterND", "c,i,x", reduction="add"), [3], {"c": weights(4), "i": [[1], [1], [-1]]}),
    (7, node("DepthToSpace", blocksize=2), [1, 8, 1, 2], {}),
    (11, node("DepthToSpace", blocksize=2, mode="CRD"), [1, 8, 1, 2], {}),
    (7, node("SpaceToDepth", blocksize=2), [1, 2, 2, 4], {}),
    (11, node("CumSum", "x,a", exclusive=1, reverse=1), CUBE, {"a": -1}),
    (7, node("ReduceSum", axes=[0, 2], keepdims=0), CUBE, {}),
    (13, node("ReduceSum", noop_with_empty_axes=1), CUBE, {}),
    (13, node("ReduceMean"), CUBE, {}),
    (18, node("ReduceMin", "x,a"), CUBE, {"a": [-1]}),
    (13, node("ReduceL1", axes=[1]), CUBE, {}),
    (13, node("ReduceL2", axes=[1]), CUBE, {}),
    (13, node("ReduceLogSumExp", axes=[1]), CUBE, {}),
    (7, node("GlobalAveragePool"), IMAGE, {}),
    (7, node("GlobalMaxPool"), IMAGE, {}),
    (7, node("GlobalLpPool"), IMAGE, {}),
    (7, node("Upsample", scales=[1.0, 1.0, 1.5, 2.0]), IMAGE, {}),
    (9, node("Upsample", "x,s", mode="linear"), IMAGE, {"s": [1.0, 1.0, 2.0, 3.0]}),
    (10, node("Resize", "x,s"), IMAGE, {"s": [1.0, 1.0, 0.6, 1.7]}),
    (10, node("Resize", "x,s", mode="linear"), IMAGE, {"s": [1.0, 1.0, 0.6, 1.7]}),
    (13, node("Scaler", offset=[1.0, 0.5], scale=[2.0, -3.0], **ML), [1, 2], {}),
    (13, node("LinearRegressor", coefficients=[1.0, 2.0, 3.0, 4.0], targets=2, **ML), [1, 2], {}),
]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form[1].op_type}-{form[0]}")
def test_operator_form(form, tmp_path):
    opset, step, shape, constants = form
    model = model_of(step, shape, constants, opset=opset, outputs=",".join(step.output))
    assert_reads_like_runtime(model, tmp_path)


# onnxruntime has no kernels for these, so each is paired with the nodes that mean the same today.
OLD_FORMS = [
    (
        node("Mul", "x,c", broadcast=1, axis=1),
        {"c": weights(2)},
        [node("Mul", "x,d")],
        {"d": weights(2)[:, None, None]},
    ),
    (node("Sub", "x,c", broadcast=1), {"c": weights(5)}, [node("Sub", "x,c")], {"c": weights(5)}),
    (node("PRelu", "x,s"), {"s": [3.0, -2.0]}, [node("PRelu", "x,s")], {"s": [[[3.0]], [[-2.0]]]}),
    (node("Dropout", is_test=1), {}, [node("Identity")], {}),
    (
        node("BatchNormalization", "x,g,b,m,v", is_test=1),
        STATISTICS,
        [node("BatchNormalization", "x,g,b,m,v")],
        STATISTICS,
    ),
    (
        node("AveragePool", kernel_shape=[3, 3], pads=[1] * 4),
        {},
        [node("AveragePool", kernel_shape=[3, 3], pads=[1] * 4)],
        {},
    ),
    (
        node("Upsample", height_scale=2.0, width_scale=3.0),
        {},
        [node("Resize", "x,,s")],
        {"s": [1.0, 1.0, 2.0, 3.0]},
    ),
    (
        node("Gemm", "x,w,c", broadcast=1),
        {"w": weights(40, 3), "c": weights(3)},
        [node("Flatten", "x", "f"), node("Gemm", "f,w,c")],
        {"w": weights(40, 3), "c": weights(3)},
    ),
]


@pytest.mark.parametrize("form", OLD_FORMS, ids=lambda form: form[0].op_type)
def test_opset_6(form, tmp_path):
    old, old_constants, new, new_constants = form
    judge = model_of(new, IMAGE, new_constants)
    assert_reads_like_runtime(model_of(old, IMAGE, old_constants, opset=6), tmp_path, judge=judge)


def window_attributes(draw, rank, *, dilated=True):
    attributes = {
        "kernel_shape": [draw.randint(1, 3) for _ in range(rank)],
        "strides": [draw.randint(1, 3) for _ in range(rank)],
        "auto_pad": draw.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]),
    }
    if attributes["auto_pad"] == "NOTSET":
        attributes["pads"] = [draw.randrange(length) for length in 2 * attributes["kernel_shape"]]
    # onnxruntime refuses, or pads wrongly, a dilated window with SAME.
    if dilated and "SAME" not in attributes["auto_pad"]:
        attributes["dilations"] = [draw.randint(1, 2) for _ in range(rank)]
    return attributes


def random_convolution(draw):
    op, rank, groups = (
        draw.choice(["Conv", "ConvTranspose"]),
        draw.choice([1, 1, 2, 2, 3]),
        draw.randint(1, 2),
    )
    attributes, size = window_attributes(draw, rank), [draw.randint(5, 8 - rank) for _ in range(rank)]
    if op == "ConvTranspose":
        pairs = zip(attributes["strides"], attributes["kernel_shape"], strict=True)
        if "SAME" in attributes["auto_pad"]:
            attributes["strides"] = [min(pair) for pair in pairs]
        attributes["output_padding"] = [draw.randrange(stride) for stride in attributes["strides"]]
        if draw.random() < 0.3:
            attributes["output_shape"] = [
                n * s - s + 1 for n, s in zip(size, attributes["strides"], strict=True)
            ]
    constants = {"w": weights(2, 2 // groups, *attributes["kernel_shape"]), "b": weights(2)}
    step = node(op, "x,w,b", group=groups, **attributes)
    return model_of(step, [1, 2, *size], constants, opset=draw.choice([7, 11, 22])), True


def random_pool(draw):
    op, rank = draw.choice(["AveragePool", "AveragePool", "MaxPool", "LpPool"]), draw.randint(1, 2)
    opset = draw.choice([7, 11, 19, 22])
    attributes = window_attributes(draw, rank, dilated=opset >= 19)
    if opset >= 19 or (opset >= 10 and op != "LpPool"):
        attributes["ceil_mode"] = draw.randint(0, 1)
    if op != "MaxPool":
        attributes |= (
            {"p": draw.randint(1, 2)} if op == "LpPool" else {"count_include_pad": draw.randint(0, 1)}
        )
    shape = [1, 1, *(draw.randint(5, 8) for _ in range(rank))]
    return model_of(node(op, **attributes), shape, opset=opset), op == "AveragePool"


def random_resize(draw):
    transforms = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {
        "mode": draw.choice(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": draw.choice(transforms),
        "nearest_mode": draw.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "cubic_coeff_a": draw.choice([-0.5, -0.75]),
    }
    if attributes["mode"] != "nearest":
        attributes["antialias"] = draw.randint(0, 1)
    if attributes["mode"] == "cubic":
        attributes["exclude_outside"] = draw.randint(0, 1)
    shape = [1, 1, draw.randint(3, 6), draw.randint(3, 6)]
    if draw.random() < 0.5 or attributes["coordinate_transformation_mode"] == "align_corners":
        names, given = "x,,,s", [1, 1, draw.randint(1, 11), draw.randint(1, 11)]
    else:
        names, given = "x,,s", [1.0, 1.0, *(draw.choice([0.5, 0.7, 1.5, 2.0, 2.3]) for _ in range(2))]
    return model_of(node("Resize", names, **attributes), shape, {"s": given}, opset=19), True


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make", [random_convolution, random_pool, random_resize])
def test_random_windows(make, seed, tmp_path):
    model, linear = make(random.Random(seed))
    assert_reads_like_runtime(model, tmp_path, linear=linear)


CELLS = [
    ("RNN", 1, {}),
    ("RNN", 1, {"activations": ["Relu"]}),
    ("GRU", 3, {}),
    ("GRU", 3, {"linear_before_reset": 1}),
    ("LSTM", 4, {}),
]


@pytest.mark.parametrize(
    ("cell", "direction"), list(itertools.product(CELLS, ["forward", "reverse", "bidirectional"]))
)
def test_recurrent_cell(cell, direction, tmp_path):
    (op, gates, attributes), passes = cell, 1 + (direction == "bidirectional")
    attributes = {
        name: value * passes if name == "activations" else value for name, value in attributes.items()
    }
    constants = {"w": weights(passes, 3 * gates, 2), "r": weights(passes, 3 * gates, 3) / 2}
    constants |= {
        "b": weights(passes, 6 * gates),
        "h": weights(passes, 1, 3),
        "c": weights(passes, 1, 3, seed=1),
    }
    inputs, outputs = ("x,w,r,b,,h,c", "y,last,cell") if op == "LSTM" else ("x,w,r,b,,h", "y,last")
    step = node(op, inputs, outputs, hidden_size=3, direction=direction, **attributes)
    assert_reads_like_runtime(model_of(step, [3, 1, 2], constants, outputs=outputs), tmp_path)


LSTM = {"w": weights(1, 4, 2), "r": weights(1, 4, 1), "p": weights(1, 3), "n": np.array([2], np.int32)}
TO_INT = {"to": TensorProto.INT64}


@pytest.mark.parametrize(
    ("steps", "constants", "status", "reason"),
    [
        ([node("Sign", name="culprit")], {}, "unbounded", "jumps"),
        ([node("ArgMax", name="culprit")], {}, "unbounded", "jumps"),
        ([node("Cast", name="culprit", **TO_INT)], {}, "unbounded", "jumps"),
        ([node("ThresholdedRelu", name="culprit")], {}, "unbounded", "jumps"),
        ([node("Shrink", name="culprit")], {}, "unbounded", "jumps"),
        ([node("QuantizeLinear", "x,s", name="culprit")], {"s": 0.1}, "unbounded", "jumps"),
        ([node("Celu", alpha=-1.0, name="culprit")], {}, "unbounded", ""),
        ([node("Dropout", "x,r,t", name="culprit")], {"r": 0.5, "t": True}, "unsupported", "eval mode"),
        (
            [node("RandomNormalLike", "x", "n", name="culprit"), node("Add", "x,n")],
            {},
            "unsupported",
            "random",
        ),
        ([node("LSTM", "x,w,r,,,,,p", hidden_size=1, name="culprit")], LSTM, "unsupported", "peepholes"),
        ([node("LSTM", "x,w,r,,n", hidden_size=1, name="culprit")], LSTM, "unsupported", "stop early"),
        ([node("Relu", leak=0.5, name="culprit")], {}, "unsupported", "no attribute leak"),
        ([node("Relu", domain="my.ops", name="culprit")], {}, "unsupported", "my.ops.Relu"),
        ([node("Gelu", name="culprit")], {}, "unsupported", "no operator Gelu"),
        (
            [node("Less", "x,z", "m", name="culprit"), node("Where", "m,c,x", "w"), node("Softmax", "w")],
            {"z": 0.0, "c": -math.inf},
            "unbounded",
            "jumps",
        ),
    ],
)
def test_an_obstacle_is_named(steps, constants, status, reason, tmp_path):
    network = lipcheck.estimate(save(model_of(steps, [3, 1, 2], constants), tmp_path)).network
    assert network.status == status
    assert any("culprit" in text and reason in text for text in network.reasons), network.reasons


@pytest.mark.parametrize("step", [node("Add", "x,x"), node("Neg"), node("Abs")], ids=lambda s: s.op_type)
def test_short_integers_wrap_around(step, tmp_path):
    path = save(model_of(step, [2], dtype=TensorProto.INT8), tmp_path)
    assert lipcheck.estimate(path).network.status == "unbounded"


def test_interpolating_integers_rounds(tmp_path):
    step = node("Resize", "x,,s", mode="linear")
    model = model_of(step, IMAGE, {"s": [1.0, 1.0, 2.0, 2.0]}, dtype=TensorProto.UINT8)
    assert lipcheck.estimate(save(model, tmp_path)).network.status == "unbounded"


def branch(condition):
    arms = {
        f"{side}_branch": model_of(
            node("Mul", f"x,{side}", f"{side}_y"), {}, {side: k}, outputs=f"{side}_y"
        ).graph
        for side, k in [("then", 1.0), ("else", 100.0)]
    }
    nodes = [node(condition, "x", "n"), node("Cast", "n", "f", to=1), node("Greater", "f,limit", "c")]
    return model_of([*nodes, node("If", "c", name="choice", **arms)], [1], {"limit": 2.0})


def test_a_branch_on_a_shape_is_taken_and_one_on_data_is_refused(tmp_path):
    assert assert_reads_like_runtime(branch("Size"), tmp_path).upper == pytest.approx(100)
    network = lipcheck.estimate(save(branch("ReduceSum"), tmp_path)).network
    assert network.status != "certified" and any("choice" in reason for reason in network.reasons)


def test_a_local_function_is_inlined_with_its_defaults(tmp_path):
    leaky = node("LeakyRelu")
    leaky.attribute.add(name="alpha", type=onnx.AttributeProto.FLOAT, ref_attr_name="slope")
    function = helper.make_function(
        "local", "Leak", ["x"], ["y"], [leaky], [helper.make_opsetid("", 16)],
        attribute_protos=[helper.make_attribute("slope", 3.0)],
    )  # fmt: skip
    calls = [node("Leak", "x", "h", domain="local"), node("Leak", "h", domain="local", slope=5.0)]
    network = assert_reads_like_runtime(model_of(calls, [3], functions=[function]), tmp_path)
    assert network.upper == pytest.approx(15)


def test_a_node_without_a_rule_runs_through_onnx2torch(tmp_path):
    nodes = [node("Conv", "x,w", "h"), node("LRN", "h", size=3, alpha=0.5, name="local_norm")]
    model = model_of(nodes, IMAGE, {"w": weights(4, 2, 1, 1)}, opset=13)
    network = assert_reads_like_runtime(model, tmp_path, status="unsupported")
    assert network.upper is None and network.lower > 1 and "local_norm" in network.reasons[0]


def test_a_wrong_converter_is_caught_by_the_runtime(tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, ("", "Gemm"), lambda step: step.b.matmul(step[0], step[1]))
    model = model_of(node("Gemm", "x,w", alpha=1.001), [1, 3], {"w": weights(3, 3)})
    with pytest.raises(lipcheck.LipcheckError, match="differs from the model itself"):
        lipcheck.load(save(model, tmp_path))


def test_a_batch_runs_through_to_module(samples):
    module, run = lipcheck.load(samples / "cnn.onnx").to_module(), runner_for(onnx.load(samples / "cnn.onnx"))
    (value,) = module.graph.inputs
    x = weights(3, *value.shape[1:])
    expected = np.concatenate([run({value.name: sample[None]})[0] for sample in x])
    np.testing.assert_allclose(module(torch.from_numpy(x)), expected, rtol=1e-4, atol=1e-4)


UNREAD = {
    # Precision, or the layout of outputs that have no rule.
    "stash_type", "precision", "saturate", "round_mode", "storage_order",
    # Repeats what the shapes tell.
    "hidden_size", "num_outputs", "targets", "spatial", "output_sequence",
    # Only for activations that have no rule.
    "activation_alpha", "activation_beta",
    # No effect on the numbers.
    "consumed_inputs", "seed", "multi_class", "classlabels_strings", "classlabels_int64s",
    # Constant's, which are told apart by their type.
    "value_float", "value_floats", "value_int", "value_ints", "value_string", "value_strings",
}  # fmt: skip


def test_every_attribute_in_the_specification_is_read_or_known_not_to_matter():
    files = Path(converters.__file__).parent.parent.rglob("*.py")
    words = {word for file in files for word in re.findall(r'"(\w+)"', file.read_text())}
    attributes = {
        name
        for schema in defs.get_all_schemas_with_history()
        if (schema.domain, schema.name) in CONVERTERS
        and schema.since_version <= REVIEWED_OPSETS[schema.domain]
        for name in schema.attributes
    }
    assert attributes - words <= UNREAD


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("opset", "mode", "shape"),
    [(16, "bilinear", IMAGE), (16, "nearest", IMAGE), (20, "cubic", IMAGE), (20, "linear", [2, 1, 2, 3, 4])],
)
def test_sampling_on_a_stored_grid(opset, mode, shape, padding, corners, tmp_path):
    # In quarters, so that some points lie halfway between entries.
    grid = np.round(6 * weights(shape[0], *[5] * (len(shape) - 2), len(shape) - 2)) / 4
    step = node("GridSample", "x,g", mode=mode, padding_mode=padding, align_corners=corners)
    assert_reads_like_runtime(model_of(step, shape, {"g": grid}, opset=opset), tmp_path, linear=True)


def test_sums_into_zeros_have_the_norm_of_their_matrix(tmp_path):
    constants = {"c": np.zeros((2, 3), np.float32), "i": [[0] * 3, [-1] * 3, [0] * 3]}
    model = model_of(node("ScatterElements", "c,i,x", reduction="add"), [3, 3], constants)
    assert assert_reads_like_runtime(model, tmp_path, linear=True).upper == pytest.approx(math.sqrt(2))


@pytest.mark.parametrize(("size", "corners"), [([1, 2, 3, 4], 0), ([1, 2, 3, 4], 1), ([2, 1, 2, 3, 2], 0)])
def test_sampling_on_an_affine_grid(size, corners, tmp_path):
    constants = {"t": weights(size[0], len(size) - 2, len(size) - 1), "s": size}
    nodes = [node("AffineGrid", "t,s", "g", align_corners=corners), node("GridSample", "x,g")]
    assert_reads_like_runtime(model_of(nodes, size, constants, opset=20), tmp_path, linear=True)
