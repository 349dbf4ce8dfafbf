"""One small converter for each ATen operator. To add an operator, add a function under `@converts`."""

from lipcheck.formats.pytorch.converters import (  # noqa: F401
    arithmetic,
    attention,
    backward,
    distances,
    elementwise,
    layers,
    norms,
    pooling,
    recurrent,
    reductions,
    sparse,
    views,
)
from lipcheck.formats.pytorch.converters.complex import convert_complex
from lipcheck.formats.pytorch.converters.decisions import DECISIONS
from lipcheck.formats.pytorch.converters.table import Emitter, NoRule, converter_for

__all__ = ["DECISIONS", "Emitter", "NoRule", "convert_complex", "converter_for"]
