"""What the ONNX specification says of a node's operator: its schema, its definition, and whether it jumps."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

from onnx import FunctionProto, NodeProto, TypeProto, defs, helper

from lipcheck.formats.onnx.step import NoRule, OnnxNode
from lipcheck.formats.onnx.structure import all_nodes, domain_of, subgraphs

REVIEWED_OPSETS = {"": 29, "ai.onnx.ml": 5}
"""The converters were read against the specification up to here. A later operator version has no rule."""

RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
JUMPS = {
    "And", "ArgMax", "ArgMin", "Binarizer", "BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr",
    "BitwiseXor", "CategoryMapper", "Ceil", "DynamicQuantizeLinear", "Equal", "Floor", "Greater",
    "GreaterOrEqual", "Hardmax", "LabelEncoder", "Less", "LessOrEqual", "Mod", "NonMaxSuppression", "NonZero",
    "Not", "OneHot", "OneHotEncoder", "Or", "QLinearConv", "QLinearMatMul", "QuantizeLinear", "Round",
    "SVMClassifier", "Sign", "ThresholdedRelu", "TreeEnsemble", "TreeEnsembleClassifier",
    "TreeEnsembleRegressor", "Unique", "Xor",
}  # fmt: skip
JUMPING = "it jumps, so no constant exists"


@cache
def _schema(op: str, opset: int, domain: str) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op, opset, domain)
    except defs.SchemaError:
        return None


def schema_of(node: NodeProto, opsets: Mapping[str, int]) -> defs.OpSchema | None:
    domain = domain_of(node.domain)
    return _schema(node.op_type, opsets.get(domain, 0), domain) if domain in REVIEWED_OPSETS else None


def require_known_form(step: OnnxNode) -> None:
    """Raises NoRule for a version or an attribute whose meaning would have to be guessed."""
    domain, schema = domain_of(step.node.domain), step.schema
    if domain not in REVIEWED_OPSETS:
        return
    if schema is None:
        raise NoRule(f"the model's opset has no operator {step.op}")
    if schema.since_version > REVIEWED_OPSETS[domain]:
        raise NoRule(f"version {schema.since_version} of {step.op} is newer than lipcheck's rules")
    if (
        not schema.min_input <= len(step.entries) <= schema.max_input
        or len(step.node.output) > schema.max_output
    ):
        raise ValueError("it has the wrong number of inputs or outputs")
    formal = schema.attributes if step.given else {}
    for name, attribute in step.given.items():
        if name not in formal or attribute.type != int(formal[name].type):  # type: ignore[call-overload]
            raise NoRule(f"version {schema.since_version} of {step.op} has no attribute {name} of that type")


def why_no_rule(step: OnnxNode) -> NoRule:
    if step.schema and step.op in JUMPS:
        return NoRule(JUMPING, "unbounded")
    if step.schema and step.op in RANDOM:
        return NoRule("it draws random numbers")
    if subgraphs(step.node):
        return NoRule("there is no rule for a loop, or for a branch on the input")
    domain = domain_of(step.node.domain)
    return NoRule(f"there is no rule for {domain + '.' if domain else ''}{step.op}")


def has_definition(step: OnnxNode) -> bool:
    schema: Any = step.schema  # onnx's stubs leave out what a schema says of its function.
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def definition(step: OnnxNode, opset: int) -> FunctionProto | None:
    """The operator in simpler ones, where the specification gives that, with its attributes filled in."""
    schema: Any = step.schema
    if schema is None:
        return None
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:
        types = [
            helper.make_tensor_type_proto(entry.dtype, step[place].shape) if entry else TypeProto()
            for place, entry in enumerate(step.entries)
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions), step.node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    elif versions := [v for v in schema.function_opset_versions if v <= opset]:
        body = schema.get_function_with_opset_version(max(versions))
    else:
        return None
    function = FunctionProto.FromString(body)
    for node in all_nodes(function.node):
        _fill_references(node, step, schema)
    return function if function.node else None


def _fill_references(node: NodeProto, step: OnnxNode, schema: defs.OpSchema) -> None:
    for attribute in list(node.attribute):
        if reference := attribute.ref_attr_name:
            name = attribute.name
            attribute.CopyFrom(step.given.get(reference, schema.attributes[reference].default_value))
            attribute.name = name
            if not attribute.type:
                node.attribute.remove(attribute)
