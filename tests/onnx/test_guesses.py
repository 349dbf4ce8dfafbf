"""No gate passes on a length, a mask or a segment that the reader made up."""

import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper

import lipcheck
from tests.gates import gate, proved
from tests.onnx.building import model_of, node, save, weights

EYE = np.eye(2, dtype=np.float32)
STORED = {"table": weights(9, 2), "small": EYE, "big": 100 * EYE, "one": 1.0, "k": [1], "last": [2]}
ANY_LENGTH = {"ids": (TensorProto.INT64, ["batch", "length"])}
LOOKUP = node("Gather", "table,ids", "e")


def branching(x, axis, then, otherwise):
    """On whether that axis of x has length 1."""
    arms = [helper.make_graph([n], "arm", [], [ValueInfoProto(name=n.output[0])]) for n in (then, otherwise)]
    return [
        node("Shape", x, "n", start=axis, end=axis + 1),
        node("Equal", "n,k", "lone"),
        node("If", "lone", then_branch=arms[0], else_branch=arms[1]),
    ]


def test_a_convolution_over_tokens_is_bounded_for_every_length(tmp_path):
    nodes = [LOOKUP, node("Transpose", "e", "h", perm=[0, 2, 1]), node("Conv", "h,w", pads=[4, 4])]
    path = save(model_of(nodes, ANY_LENGTH, STORED | {"w": np.ones((1, 2, 9), np.float32)}), tmp_path)
    assert not lipcheck.check(path, max_layer=0.999 * 9 * 2**0.5)
    assert lipcheck.check(path, max_layer=1.1 * 9 * 2**0.5)


BY_LENGTH = {
    "a cropped matrix": [
        node("Shape", "ids", "n", start=1),
        node("Concat", "n,n", "corner", axis=0),
        node("Slice", "sums,origin,corner", "w"),
        node("MatMul", "w,e"),
    ],
    "a branch": branching("ids", 1, node("MatMul", "e,big", "p"), node("MatMul", "e,small", "q")),
}


@pytest.mark.parametrize("nodes", BY_LENGTH.values(), ids=BY_LENGTH)
def test_a_layer_that_the_length_chooses_needs_the_length(nodes, tmp_path):
    stored = STORED | {"sums": np.tril(np.ones((64, 64), np.float32)), "origin": [0, 0]}
    path = save(model_of([LOOKUP, *nodes], ANY_LENGTH, stored), tmp_path)
    assert not lipcheck.check(path, max_layer=8)
    assert lipcheck.check(path, max_layer=8, input_shape=(1, 4))


AS_FLOAT = node("Cast", "m", "f", to=TensorProto.FLOAT)
KEEPS_AT_ONE = {
    "product": [AS_FLOAT, node("Mul", "e,f", "h")],
    "choice": [node("Cast", "m", "b", to=TensorProto.BOOL), node("Where", "b,e,one", "h")],
    "sum": [AS_FLOAT, node("Sub", "one,f", "g"), node("Mul", "g,low", "s"), node("Add", "e,s", "h")],
}


@pytest.mark.parametrize("nodes", KEEPS_AT_ONE.values(), ids=KEEPS_AT_ONE)
def test_a_mask_is_free_until_it_is_held(nodes, tmp_path):
    nodes = [LOOKUP, node("Unsqueeze", "attention_mask,last", "m"), *nodes, node("MatMul", "h,big")]
    inputs = dict.fromkeys(["ids", "attention_mask"], (TensorProto.INT64, [1, 3]))
    path = save(model_of(nodes, inputs, STORED | {"low": -1e4}), tmp_path)
    assert gate(path, max_layer=101) and "--fix attention_mask=" in str(proved(path).notices)
    assert not gate(path, max_bound=101) and gate(path, max_bound=101, fix={"attention_mask": 1})


FROM_TOKENS = {
    "a mask": [
        node("Equal", "ids,k", "b"),
        node("Unsqueeze", "b,last", "m"),
        AS_FLOAT,
        node("Sub", "one,f", "g"),
        node("Mul", "e,g", "h"),
    ],
    "a count": [
        node("Sub", "ids,k", "d"),
        node("NonZero", "d", "places"),
        node("Size", "places", "m"),
        AS_FLOAT,
        node("Mul", "e,f", "h"),
    ],
}


@pytest.mark.parametrize("nodes", FROM_TOKENS.values(), ids=FROM_TOKENS)
def test_no_one_token_stands_for_all_in_what_is_computed_from_them(nodes, tmp_path):
    model = model_of([LOOKUP, *nodes, node("MatMul", "h,big")], {"ids": (TensorProto.INT64, [1, 3])}, STORED)
    path = save(model, tmp_path)
    assert gate(path, max_layer=101) and not gate(path, max_bound=1e9)


def test_the_lengths_of_sequences_are_not_taken_to_be_whole(tmp_path):
    nodes = [node("RNN", "x,w,w,,lengths", hidden_size=2)]
    inputs = {"x": [3, 1, 2], "lengths": (TensorProto.INT32, [1])}
    path = save(model_of(nodes, inputs, {"w": EYE[None]}), tmp_path)
    assert gate(path, max_layer=2) and not gate(path, max_bound=9)
    assert gate(path, max_bound=9, fix={"lengths": 3})


@pytest.mark.parametrize(("op", "limit"), [("Mul", "max_bound"), ("MatMul", "max_layer")])
def test_one_segment_does_not_stand_for_the_factors_of_the_others(op, limit, tmp_path):
    nodes = [node("Gather", "both,segment", "w"), node(op, "x,w")]
    inputs = {"x": [2, 2], "segment": (TensorProto.INT64, [])}
    path = save(model_of(nodes, inputs, {"both": np.stack([EYE, 100 * EYE])}), tmp_path)
    assert not lipcheck.check(path, **{limit: 2})
    assert lipcheck.check(path, **{limit: 2}, fix={"segment": 0})


BY_BATCH = {
    "a branch": branching("x", 0, node("MatMul", "x,small", "p"), node("MatMul", "x,big", "q")),
    "an exponent": [node("Shape", "x", "n", end=1), node("Tanh", "x", "t"), node("Pow", "t,n")],
}


@pytest.mark.parametrize("nodes", BY_BATCH.values(), ids=BY_BATCH)
def test_an_axis_whose_length_changes_the_function_is_no_batch(nodes, tmp_path):
    path = save(model_of(nodes, ["n", 2], STORED), tmp_path)
    assert "--input-shape" in str(lipcheck.estimate(path).network.reasons)
    assert lipcheck.check(path, max_bound=1.01, input_shape=(1, 2))


def test_a_branch_that_only_squeezes_the_batch_is_taken(tmp_path):
    nodes = branching("x", 0, node("Squeeze", "x", "p"), node("Identity", "x", "q"))
    assert lipcheck.check(save(model_of(nodes, ["n", 2], STORED), tmp_path), max_bound=1.01)


def test_a_matrix_packed_into_a_vector_of_bytes_is_listed(tmp_path):
    packed = node("MatMulBnb4", "h,bytes,one", domain="com.microsoft", K=2, N=2, block_size=16, quant_type=1)
    stored = STORED | {"bytes": np.full(2, 255, np.uint8)}
    path = save(model_of([node("MatMul", "x,small", "h"), packed], [1, 2], stored), tmp_path)
    assert not lipcheck.check(path, max_layer=2)


PARTS = {
    "more than once": [
        node("MaxPool", "x", "p", kernel_shape=[4], name="/MaxPool"),
        node("Conv", "p,onnx::Conv_1", "h", name="/block/conv/Conv"),
        node("Conv", "x,onnx::Conv_1", "g", name="/block_1/Conv"),
        node("Add", "h,g", name="/Add"),
    ],
    "BatchNorm": [
        node("Conv", "x,onnx::Conv_1,onnx::Conv_2", "h", name="/conv/Conv"),
        node("Relu", "h", name="/block/block.1/Relu"),
    ],
}


@pytest.mark.parametrize("cause", PARTS)
def test_a_submodule_that_the_file_records_only_in_part_is_refused(cause, tmp_path):
    stored = {"onnx::Conv_1": weights(1, 1, 1), "onnx::Conv_2": weights(1)}
    path = save(model_of(PARTS[cause], [1, 1, 4], stored), tmp_path)
    with pytest.raises(lipcheck.LipcheckError, match=cause):
        lipcheck.check(path, max_module={"block": 9})
