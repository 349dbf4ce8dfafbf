"""The operators of ai.onnx.ml that scikit-learn's linear models and perceptrons are exported with."""

from __future__ import annotations

import torch
from onnx import TensorProto

from lipcheck.formats.onnx.step import Entry, NoRule, OnnxNode, converts
from lipcheck.graph import Const
from lipcheck.ops import Operand, Softmax, UnitLength, activations

_DOMAIN = "ai.onnx.ml"


def _floats(step: OnnxNode, name: str, default: float) -> Const:
    return Const(torch.tensor(step.attr(name) or [default], dtype=torch.float32))


@converts("ZipMap", domain=_DOMAIN)
def zip_map(step: OnnxNode) -> Entry:
    """The map's values, in the order of its labels."""
    return Entry(step[0], TensorProto.FLOAT)


@converts("Scaler", domain=_DOMAIN)
def scaler(step: OnnxNode) -> Operand:
    return step.b.mul(step.b.sub(step[0], _floats(step, "offset", 0.0)), _floats(step, "scale", 1.0))


@converts("Normalizer", domain=_DOMAIN)
def normalizer(step: OnnxNode) -> Operand:
    x, b, axes = step[0], step.b, (step.rank - 1,)
    if step.choice("norm", ("L1", "L2")) == "L2":
        return b.apply(UnitLength(axes, 0.0), x)
    return b.div(x, b.reduce("sum", b.activation(activations.ABS, x), axes, keep=True))


@converts("ArrayFeatureExtractor", domain=_DOMAIN)
def array_feature_extractor(step: OnnxNode) -> Operand:
    x, index = step[0], step[1]
    if not isinstance(index, Const):
        raise NoRule("its indices depend on the input, so it jumps", "unbounded")
    places = index.tensor.flatten()
    return step.b.move("gather", lambda t: torch.atleast_2d(t.index_select(-1, places.to(t.device))), x)


def _scores(step: OnnxNode) -> Operand:
    x = step.b.reshape(step[0], (-1, step[0].shape[-1]))
    weight = _floats(step, "coefficients", 0.0).map(lambda flat: flat.reshape(-1, x.shape[-1]))
    return step.b.dense(x, weight, _floats(step, "intercepts", 0.0))


def _transformed(step: OnnxNode, scores: Operand) -> Operand:
    transform = step.choice("post_transform", ("NONE", "LOGISTIC", "SOFTMAX"))
    if transform == "SOFTMAX":
        return step.b.apply(Softmax((1,)), scores)
    return step.b.activation(activations.SIGMOID, scores) if transform == "LOGISTIC" else scores


@converts("LinearRegressor", domain=_DOMAIN, layer=True)
def linear_regressor(step: OnnxNode) -> Operand:
    step.choice("post_transform", ("NONE",))
    return _scores(step)


@converts("LinearClassifier", domain=_DOMAIN, layer=True)
def linear_classifier(step: OnnxNode) -> tuple[Operand, Operand]:
    """A label that is text is represented by its place among the classes."""
    scores = _scores(step)
    if scores.shape[1] < 2:
        raise NoRule("it has one score, and runtimes make up the other", "unbounded")
    labels = torch.tensor(step.attr("classlabels_ints") or range(scores.shape[1]))
    label = step.jump(lambda s: labels.to(s.device)[s.argmax(1)], scores, shape=scores.shape[:1])
    return label, _transformed(step, scores)
