"""A stored matrix counts for the layer limit however the graph spells its product."""

import numpy as np
import pytest

import lipcheck
from tests.onnx.building import assert_reads_like_runtime, model_of, node, save, weights

EYE = np.eye(2, dtype=np.float32)
STORED = {"big": 1000 * EYE, "small": EYE, "kernel": 1000 * EYE[:, :, None], "last": [-1]}


@pytest.mark.parametrize(
    ("op", "shape", "stored", "axes", "keep"),
    [
        ("ReduceSum", [1, 1, 3], (4, 3), [-1], 0),
        ("ReduceMean", [1, 3, 1], (3, 4), [1], 1),
        ("ReduceSum", [1, 4, 3], (4, 3), [2], 0),
        ("ReduceSum", [1, 4, 3], (4, 3), [1, 2], 0),
        ("ReduceMean", [1, 2, 1, 3], (4, 3), [1, 3], 1),
    ],
)
def test_a_product_and_a_sum_are_a_dense_layer(op, shape, stored, axes, keep, tmp_path):
    nodes = [node("Mul", "w,x", "p"), node(op, "p,axes", keepdims=keep)]
    model = model_of(nodes, shape, {"w": 100 * weights(*stored), "axes": axes})
    assert_reads_like_runtime(model, tmp_path, linear=True)
    (check,) = lipcheck.check(save(model, tmp_path), max_layer=2).checks
    assert check.verdict == "violated"


SCALED = node("Mul", "big,x", "w")
HIDING = {
    "bent before the sum": [SCALED, node("Relu", "w", "p"), node("ReduceSum", "p,last", "h", keepdims=1)],
    "modulated": [SCALED, node("Transpose", "w", "t"), node("MatMul", "x,t", "h")],
    "shifted": [node("Add", "big,x", "w"), node("MatMul", "x,w", "h")],
}


@pytest.mark.parametrize("kind", HIDING)
def test_a_modulated_matrix_leaves_the_limit_unproved(kind, tmp_path):
    nodes = [node("MatMul", "in,small", "x"), *HIDING[kind]]
    path = save(model_of(nodes, {"in": [1, 2]}, STORED, outputs="h"), tmp_path)
    result = lipcheck.check(path, max_layer=2, input_range=(0, 1))
    assert not result.passed
    assert any("weights 'big'" in each for each in result.notices)


@pytest.mark.parametrize("last", [node("ReduceSum", "w,last"), node("Conv", "x,w")], ids=["sum", "kernel"])
def test_a_modulated_matrix_is_listed_at_an_open_size(last, tmp_path):
    nodes = [node("MatMul", "small,in", "x"), node("Mul", "kernel,x", "w"), last]
    path = save(model_of(nodes, {"in": [1, 2, "length"]}, STORED), tmp_path)
    result = lipcheck.check(path, max_layer=2)
    assert [check.layer for check in result.checks if check.verdict != "pass"] == ["kernel"]


def test_positions_and_masks_are_no_layers(tmp_path):
    nodes = [
        node("Add", "x,big", "placed"),
        node("MatMul", "placed,small", "h"),
        node("Mul", "h,cos", "q"),
        node("Transpose", "q", "k", perm=[0, 2, 1]),
        node("MatMul", "q,k", "scores"),
        node("Add", "scores,big", "biased"),
        node("Softmax", "biased", "p"),
        node("Mul", "p,mask", "masked"),
        node("MatMul", "masked,h"),
    ]
    model = model_of(nodes, [1, 2, 2], STORED | {"cos": np.cos(EYE), "mask": np.tri(2, dtype=np.float32)})
    assert lipcheck.check(save(model, tmp_path), max_layer=2).passed


def test_a_layer_that_only_a_fixed_input_feeds_is_limited(tmp_path):
    nodes = [
        node("Relu", "style", "s"),
        node("MatMul", "s,big", "shift", name="side"),
        node("MatMul", "x,small", "h"),
        node("Add", "h,shift"),
    ]
    path = save(model_of(nodes, {"x": [1, 2], "style": [1, 2]}, STORED), tmp_path)
    result = lipcheck.check(path, max_layer=2, fix={"style": 1})
    assert [check.layer for check in result.checks if check.verdict == "violated"] == ["side"]
