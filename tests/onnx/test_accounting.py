"""The reader accounts for every result, axis, lookup and matrix, or the gate does not pass."""

import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

import lipcheck
from lipcheck.errors import ModelError
from lipcheck.formats.onnx.runtime import runner_for
from lipcheck.formats.onnx.step import CONVERTERS
from lipcheck.ops.builder import number
from tests.onnx.building import model_of, node, runtime_jacobian, save, weights

EYE = np.eye(2, dtype=np.float32)
BIG = 1000 * EYE
TOKENS = {"ids": (TensorProto.INT64, [1, 4])}


def network(model, folder, **options):
    return lipcheck.estimate(save(model, folder), **options).network


@pytest.mark.parametrize(("name", "until"), [("heads", "heads"), ("/heads/Split", "heads"), ("b", "b")])
@pytest.mark.parametrize("last", [node("Add", "a,b"), node("Relu", "b")], ids=["both used", "one dropped"])
def test_until_a_node_ends_at_all_its_outputs(name, until, last, tmp_path):
    nodes = [node("MatMul", "x,w", "h"), node("Split", "h", "a,b", axis=1, name=name), last]
    model = model_of(nodes, [1, 1], {"w": [[50.0, 1.0]]}, opset=17)
    assert network(model, tmp_path, until=until).upper >= 50


def test_until_a_submodule_ends_at_all_that_leaves_it(tmp_path):
    nodes = [
        node("MatMul", "x,big", "logvar", name="/encoder/logvar/MatMul"),
        node("MatMul", "x,small", "mu", name="/encoder/mu/MatMul"),
        node("Add", "mu,logvar", name="/Add"),
    ]
    model = model_of(nodes, [1, 2], {"big": BIG, "small": EYE})
    assert network(model, tmp_path, until="encoder").upper >= 1000
    assert network(model, tmp_path, until="encoder.mu").upper == pytest.approx(1)


COUNT = [node("Shape", "x", "n", end=1), node("Cast", "n", "count", to=TensorProto.FLOAT)]
MIXING = {
    "running sum": [node("CumSum", "x,zero")],
    "behind a dead ReLU": [node("Sub", "x,far", "h"), node("Relu", "h", "r"), node("CumSum", "r,zero")],
    "behind a switch": [
        node("Greater", "x,nought", "m"),
        node("Where", "m,x,nought", "r"),
        node("CumSum", "r,zero"),
    ],
    "sum": [node("ReduceSum", "x,zeros")],
    "softmax": [node("Softmax", axis=0)],
    "scaled by the length": [*COUNT, node("Mul", "x,count")],
    "steeper from the fifth on": [
        node("Slice", "x,zeros,five", "head"),
        node("Slice", "x,five,end", "tail"),
        node("Mul", "tail,far", "steep"),
        node("Concat", "head,steep", axis=0),
    ],
    "dilated convolution": [
        node("Reshape", "x,row", "h"),
        node("Conv", "h,kernel", dilations=[100], pads=[100, 0]),
    ],
}
KEEPING_APART = {
    "dense": [node("MatMul", "x,w", "h"), node("Softmax", "h", axis=1)],
    "transposed": [node("Transpose", "x", "h"), node("MatMul", "w,h")],
    "flattened": [node("Reshape", "x,flat", "h"), node("Tanh", "h")],
    "a constant for each sample": [node("Shape", "x", "s"), node("Expand", "far,s", "c"), node("Add", "x,c")],
}
CONSTANTS = {
    "zero": 0, "zeros": [0], "five": [5], "end": [2**40], "row": [1, 1, -1], "flat": [-1], "far": 1000.0,
    "nought": 0.0, "kernel": [[[1.0, 1.0]]], "w": weights(2, 2),
}  # fmt: skip


@pytest.mark.parametrize("kind", MIXING)
def test_an_axis_along_which_samples_mix_is_no_batch(kind, tmp_path):
    model = model_of(MIXING[kind], ["batch", 2], CONSTANTS)
    found = network(model, tmp_path)
    assert found.status == "unsupported" and "--input-shape x=batch,2" in found.reasons[0]
    assert network(model, tmp_path, input_shape=(6, 2)).status == "certified"


@pytest.mark.parametrize("axis", ["time", None])
@pytest.mark.parametrize("kind", KEEPING_APART)
def test_a_true_batch_axis_needs_no_shape_whatever_its_name(kind, axis, tmp_path):
    report = lipcheck.estimate(save(model_of(KEEPING_APART[kind], [axis, 2], CONSTANTS), tmp_path))
    assert report.network.status == "certified" and not report.assumptions


def test_an_axis_that_broadcasts_to_its_only_other_length_is_no_batch(tmp_path):
    nodes = [node("Add", "x,table", "h"), node("CumSum", "h,zero")]
    model = model_of(nodes, ["T", 2], {"table": weights(20, 2), "zero": 0})
    assert network(model, tmp_path).status == "unsupported"


def test_layers_behind_mixing_are_bounded_at_every_length(tmp_path):
    nodes = [node("Reshape", "x,row", "h"), node("Conv", "h,kernel", pads=[1, 0])]
    path = save(model_of(nodes, ["T", 1], CONSTANTS), tmp_path)
    assert not lipcheck.check(path, max_layer=1.5).passed and lipcheck.check(path, max_layer=2.1).passed


def two_lookups(first, second, *before):
    nodes = [*before, node("Gather", first, "e"), node("Gather", second, "f"), node("Add", "e,f")]
    stored = {"table": weights(9, 2), "copy": weights(9, 2), "other": weights(9, 2, seed=1), "flat": [-1]}
    return model_of(nodes, TOKENS, stored | {f"i{n}": [n] for n in range(5)})


def cut(name, start, end):
    return node("Slice", f"ids,i{start},i{end},i1", name)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (two_lookups("table,ids", "table,ids"), 2),
        (two_lookups("table,ids", "copy,row", node("Reshape", "ids,flat", "row")), 2),
        (two_lookups("table,a", "table,b", cut("a", 0, 3), cut("b", 0, 3)), 2),
        (two_lookups("table,a", "table,b", cut("a", 0, 2), cut("b", 2, 4)), 2**0.5),
        (two_lookups("table,ids", "other,ids"), 2**0.5),
        (two_lookups("table,a", "table,b", cut("a", 0, 3), cut("b", 1, 4)), None),
        (two_lookups("table,ids", "table,b", node("Mod", "ids,i3", "b")), None),
        (two_lookups("table,b", "other,b", node("Concat", "ids,ids", "b", axis=1)), None),
    ],
)
def test_lookups_of_the_same_tokens_are_one_input_or_refused(model, expected, tmp_path):
    report = lipcheck.estimate(save(model, tmp_path))
    assert report.network.upper == (expected and pytest.approx(expected))
    assert not any("onnxruntime" in assumption for assumption in report.assumptions)


def branch(*nodes, inputs=(), outputs="out"):
    typed = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in inputs]
    return helper.make_graph(nodes, "body", typed, [ValueInfoProto(name=n) for n in outputs.split(",")])


def custom(inputs="x", **attributes):
    return node("Secret", inputs, "h", domain="custom", **attributes)


UNKNOWN = node("Secret", "x", "u", domain="custom")
SIGN = [node("ReduceMax", "x", "top", keepdims=0), node("Cast", "top", "sign", to=TensorProto.BOOL)]
PICKS = branch(node("Identity", "big", "out"))
LOOP = branch(
    node("Gather", "stack,i", "w"),
    node("MatMul", "z,w", "out"),
    inputs=[("i", TensorProto.INT64), ("go", TensorProto.BOOL), ("z", TensorProto.FLOAT)],
    outputs="go,out",
)
HIDING = {
    "input": [custom("x,big")],
    "packed input": [custom("x,packed")],
    "tensor attribute": [custom(w=numpy_helper.from_array(BIG))],
    "flat attribute": [custom(w=BIG.ravel().tolist())],
    "bytes attribute": [custom(engine=bytes(2000))],
    "subgraph": [custom(body=branch(node("Secret", "x,big", "out", domain="custom")))],
    "unknown attribute": [node("Gemm", "x,small", "h", gain=1000.0)],
    "decoded weight": [node("Secret", "packed", "w", domain="custom"), node("MatMul", "x,w", "h")],
    "einsum of unknown shape": [UNKNOWN, node("Einsum", "u,big", "h", equation="bi,ij->bj")],
    "stack of unknown shape": [UNKNOWN, node("MatMul", "u,stack", "h")],
    "expanded weight": [
        UNKNOWN,
        node("Shape", "u", "s"),
        node("Expand", "big,s", "w"),
        node("MatMul", "u,w", "h"),
    ],
    "picked by a branch": [
        *SIGN,
        node("If", "sign", "w", then_branch=PICKS, else_branch=PICKS),
        node("MatMul", "x,w", "h"),
    ],
    "picked by a mask": [*SIGN, node("Where", "sign,big,small", "w"), node("MatMul", "x,w", "h")],
    "picked in a loop": [node("Loop", "one,,x", "h", body=LOOP)],
}
STORED = {"big": BIG, "small": EYE, "stack": BIG[None], "packed": np.ones((2, 1, 8), np.uint8), "one": 1}


@pytest.mark.parametrize("kind", HIDING)
def test_a_matrix_without_a_rule_leaves_the_layer_limit_unproved(kind, tmp_path):
    model = model_of([*HIDING[kind], node("MatMul", "h,small")], [1, 2], STORED)
    result = lipcheck.check(save(model, tmp_path), max_layer=2)
    assert {check.verdict for check in result.checks} == {"pass", "unproved"}
    assert any("holds the weights '" in notice for notice in result.notices)


def test_a_function_is_not_taken_for_an_operator_that_the_opset_lacks(tmp_path):
    body = [node("Constant", "", "w", value=numpy_helper.from_array(BIG)), node("MatMul", "x,w")]
    function = helper.make_function("", "Gelu", ["x"], ["y"], body, [helper.make_opsetid("", 18)])
    assert network(model_of(node("Gelu"), [1, 2], functions=[function]), tmp_path).upper >= 1000


def test_behind_an_obstacle_recurrent_weights_are_limited_and_vectors_and_masks_are_not(tmp_path):
    nodes = [
        custom("x,gain,mask"),
        node("Add", "h,big", "shifted"),
        node("RNN", "shifted,stack,stack", "r", hidden_size=2, name="cell"),
        node("MatMul", "r,small"),
    ]
    model = model_of(nodes, [1, 2], STORED | {"gain": [9.0, 9.0], "mask": EYE.astype(bool)})
    result = lipcheck.check(save(model, tmp_path), max_layer=2)
    failed = [check.layer for check in result.checks if check.verdict != "pass"]
    assert failed == ["cell.weight_ih", "cell.weight_hh"]


def test_two_weights_of_one_name_are_refused(tmp_path):
    model = model_of(node("MatMul", "x,w"), [1, 2], {"w": BIG})
    model.graph.initializer.append(numpy_helper.from_array(EYE, "w"))
    with pytest.raises(ModelError, match="two weights named 'w'"):
        lipcheck.load(save(model, tmp_path))


def stored_in_every_way(tensors):
    inner = {name: numpy_helper.from_array(array, name) for name, array in tensors.items()}
    body = [node("Constant", "", "w", value=inner["function"]), node("MatMul", "x,w")]
    function = helper.make_function("local", "Layer", ["x"], ["y"], body, [helper.make_opsetid("", 18)])
    taken = branch(node("MatMul", "d,branch", "out"))
    taken.initializer.append(inner["branch"])
    nodes = [
        node("Constant", "", "w", value=inner["constant"]),
        node("MatMul", "x,w", "a"),
        node("FusedGemm", "a,fused", "b", domain="com.microsoft", activation="Tanh"),
        node("Layer", "b", "c", domain="local"),
        node("DequantizeLinear", "levels,scale", "real"),
        node("Einsum", "c,real", "d", equation="bi,ij->bj"),
        node("If", "yes", then_branch=taken, else_branch=taken),
    ]
    stored = {
        "fused": tensors["fused"],
        "scale": tensors["scale"],
        "levels": EYE.astype(np.int8),
        "yes": True,
    }
    return model_of(nodes, ["batch", 2], stored, functions=[function])


@pytest.mark.parametrize("grown", [None, "constant", "fused", "function", "scale", "branch"])
def test_no_stored_tensor_can_grow_unseen_by_the_gate(grown, tmp_path):
    names = ["constant", "fused", "function", "branch"]
    tensors = {name: np.linalg.qr(weights(2, 2, seed=seed))[0] for seed, name in enumerate(names)}
    tensors["scale"] = np.ones(2, np.float32)
    model = stored_in_every_way({name: t * (3 if name == grown else 1) for name, t in tensors.items()})
    slope = np.linalg.norm(runtime_jacobian(runner_for(model), np.zeros((1, 2))), 2)
    result = lipcheck.check(save(model, tmp_path), max_bound=2, max_layer=2)
    assert (slope > 2) == bool(grown)
    assert sum(check.verdict != "pass" for check in result.checks) == 2 * bool(grown)


def test_a_misreading_that_a_relu_hides_is_found(tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, ("", "Neg"), lambda step: step.b.mul(step[0], number(-0.5)))
    nodes = [node("Neg", "x", "a"), node("Sub", "a,far", "b"), node("Relu", "b")]
    with pytest.raises(ModelError, match="differs"):
        lipcheck.load(save(model_of(nodes, [1, 8], CONSTANTS), tmp_path))


def test_a_misreading_inside_the_range_is_found(tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, ("", "Neg"), lambda step: step.b.mul(step[0], number(-0.5)))
    nodes = [node("Sub", "x,far", "a"), node("Relu", "a", "b"), node("Neg", "b")]
    path = save(model_of(nodes, [1, 8], CONSTANTS), tmp_path)
    with pytest.raises(ModelError, match="differs"):
        lipcheck.estimate(path, input_range=(1000, 2000))
