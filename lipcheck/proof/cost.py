"""The work in a node. Effort is planned from this, so that results repeat."""

from lipcheck.graph import Node
from lipcheck.ops import Weighted


def multiplications(node: Node) -> int:
    """Roughly, to run the node once."""
    if not isinstance(node.op, Weighted):
        return node.output.size
    channels = node.output.shape[node.op.channel_axis]
    return node.output.size * node.op.weight.tensor.numel() // max(1, channels)
