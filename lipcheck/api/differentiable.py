"""The network's bound as a term in the user's own loss."""

from __future__ import annotations

import warnings
from operator import attrgetter
from typing import Unpack

import torch
from torch import Tensor, nn

from lipcheck.errors import UsageError
from lipcheck.formats import load_model
from lipcheck.formats.checkpoint.scaling import scaled_module
from lipcheck.formats.checkpoint.store import some
from lipcheck.graph import Graph
from lipcheck.measurement.models import open_model
from lipcheck.measurement.problem import graph_of, problem_of
from lipcheck.options.keywords import Options, takes
from lipcheck.options.settings import Settings
from lipcheck.training.bound import LogBound, followed_names
from lipcheck.training.layout import Layout, Values, find_layout


class DifferentiableBound(nn.Module):
    """Call it for the bound at the model's present weights. Its parameters are its multipliers alone."""

    def __init__(self, model: nn.Module, layout: Layout, log_bound: LogBound) -> None:
        super().__init__()
        self.log_bound, self._layout = log_bound, layout
        self._models = (model,)  # In a tuple, or the model's parameters would count as ours.

    def forward(self) -> Tensor:
        like = self.log_bound.ellipsoid.like
        with torch.autocast(like.device.type, enabled=False):
            values = {name: attrgetter(name)(self._models[0]).to(like) for name in self._layout.stored}
            return self.log_bound(self._layout.constants(values)).exp()


@takes(Options)
def differentiable_bound(model: nn.Module, **options: Unpack[Options]) -> DifferentiableBound:
    """A module whose call returns the model's bound as a scalar, with gradients for the model's weights.

    It steers training and proves nothing: prove the result with `check(..., tight=True)`. Give its
    `parameters()` to an optimiser too, at a rate near 0.03. They are the multipliers that make it tight.

    The options are those of `estimate`.

    Raises:
        LipcheckError: The model has no bound, or its input shape is not known.
    """
    if not isinstance(model, nn.Module):
        raise UsageError("`differentiable_bound` takes a torch module. For a file, use `finetune`.")
    settings = Settings.of(**options)
    opened = open_model(model, settings)
    graph = graph_of(opened, settings)
    if graph is None:
        raise UsageError("The module does not tell the shape of its input. Give `input_shape`.")

    def read_back(values: Values) -> Graph | None:
        return graph_of(load_model(scaled_module(model, values), opened.request), settings)

    log_bound = LogBound(problem_of(opened, settings), settings.seed)
    followed, fixed = followed_names(graph, log_bound.loops.followed)
    layout = find_layout(graph, followed, opened.stored, read_back)
    if left_out := [*fixed, *layout.unplaced]:
        warnings.warn(
            f"The bound takes the weights of {some(left_out)} as constant, and will not follow changes.",
            stacklevel=3,
        )
    device = settings.device if options.get("device") else next(model.parameters(), torch.zeros(())).device
    return DifferentiableBound(model, layout, log_bound).to(device)
