"""The work in a node. Effort is planned from this, so that results repeat."""

from lipcheck.graph import Node


def multiplications(node: Node) -> int:
    return node.op.multiplications([value.shape for value in node.inputs], node.output.shape)
