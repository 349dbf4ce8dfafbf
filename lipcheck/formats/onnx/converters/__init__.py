"""One small function for each ONNX operator. Importing a module files its converters in the table."""

from lipcheck.formats.onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    constants,
    einsum,
    fourier,
    indexing,
    jumps,
    layers,
    machine_learning,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    shapes,
)
