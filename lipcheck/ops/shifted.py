"""An activation behind a bias that the file leaves out."""

from __future__ import annotations

from typing import NoReturn

from lipcheck.errors import ModelError
from lipcheck.graph.box import EVERYTHING, Box
from lipcheck.ops.curves import Curve


def refuse_to_run(*_inputs: object) -> NoReturn:
    raise ModelError(
        "The file lacks biases, so the network's outputs are not known. Store a bias for every layer, "
        "of zeros where it has none, and no other tensor."
    )


class Shifted(Curve):
    """f(x + b) for every b at once. Wherever x lies, its values and slopes are those of f anywhere."""

    @staticmethod
    def of(curve: Curve) -> Shifted:
        slopes = curve.slopes(EVERYTHING)
        return Shifted(curve.name, refuse_to_run, (), (slopes,), span=curve.span, slope_span=curve.slope_span)

    def values(self, box: Box) -> Box:
        return Box.of(*self.span)

    def slopes(self, box: Box) -> Box:
        (slopes,) = self.pieces
        assert isinstance(slopes, Box)
        return slopes
