"""A mask of minus infinity is a constant like any other only while nothing turns it into NaN."""

from contextlib import suppress

from lipcheck.errors import ModelError
from lipcheck.graph import Node
from lipcheck.graph.box import exact
from lipcheck.ops import Affine
from lipcheck.proof.ranges import Ranges


def adds_infinity(node: Node) -> bool:
    return (
        isinstance(node.op, Affine)
        and node.op.shift is not None
        and not node.op.shift.tensor.isfinite().all()
    )


def masks_behind_nan(ranges: Ranges) -> list[Node]:
    """A mask is the same for every input, so one run shows a row that it hides whole, or 0 times it."""
    graph = ranges.graph
    if masks := list(filter(adds_infinity, graph.nodes)):
        boxes = [(ranges.boxes[value], value.shape) for value in graph.inputs]
        with suppress(ModelError):  # A node that cannot run is in the way itself.
            outputs = graph.run(*(exact(0.5).clamp(box.lo, box.hi).expand(shape) for box, shape in boxes))
            return masks if any(output.isnan().any() for output in outputs) else []
    return []
