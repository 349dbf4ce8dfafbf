"""Chooses a positive factor for each stored tensor, so that a model or its layers meet a target."""

from lipcheck.rewrite.rescale.drift import (
    Drift,
    measure_drift,
    random_inputs,
    require_multiple,
    require_varying,
    spread_left_on,
)
from lipcheck.rewrite.rescale.homogeneity import scales_logits
from lipcheck.rewrite.rescale.layerwise import rescale_layers
from lipcheck.rewrite.rescale.product import meets_product, rescale_product
from lipcheck.rewrite.rescale.trial import Goal, Outcome, Trial
from lipcheck.rewrite.rescale.uniform import rescale_network

__all__ = [
    "Drift", "Goal", "Outcome", "Trial", "measure_drift", "meets_product", "random_inputs",
    "require_multiple", "require_varying", "rescale_layers", "rescale_network", "rescale_product",
    "scales_logits", "spread_left_on",
]  # fmt: skip
