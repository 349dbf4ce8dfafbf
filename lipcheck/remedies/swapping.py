"""What `implicit` asks of a model and its samples, before and after the swap."""

from collections.abc import Sequence

import torch

from lipcheck.errors import RewriteError, SettingError, UsageError
from lipcheck.formats.model import Model
from lipcheck.graph import Graph, run_flat
from lipcheck.measurement.problem import graph_of
from lipcheck.ops.implicit import MonotoneEquilibrium
from lipcheck.options.samples import Samples
from lipcheck.options.settings import Settings
from lipcheck.rewrite.implicit.candidates import Replacement
from lipcheck.rewrite.implicit.distil import proved_gain
from lipcheck.rewrite.rescale.drift import spread_left

_SET_ASIDE = 5
"""One sample in this many is kept out of the fit, to compare on."""
_LEAST_SPREAD = 0.02


def whole_and_part(model: Model, settings: Settings) -> tuple[Graph, Graph]:
    """The whole graph, and its part up to `--until`."""
    if model.graph is None or model.request.arch == "chain":
        raise UsageError(
            "Swapping layers needs the model's graph, and only its weights are known. Give --arch with the "
            "code for a file of weights, and --input-shape where the model does not tell it."
        )
    return model.graph, graph_of(model, settings) or model.graph


def has_equilibria(graph: Graph) -> bool:
    return any(isinstance(node.op, MonotoneEquilibrium) for node in graph.nodes)


def needs_fit(chosen: Sequence[Replacement], limit: float | None, samples: Samples | None) -> bool:
    """Otherwise W = 0 gives the original's outputs exactly, and no step could come nearer."""
    for each in chosen:
        if len(each.layers) > 1:
            problem, key = "--collapse changes the function", "collapse"
        elif limit is not None and (upper := proved_gain(each.op)) > limit:
            problem = f"'{each.name}' has the bound {upper:.5g}, above --limit"
            key = "limit"
        else:
            continue
        if samples is None:
            raise SettingError(f"{problem}, so the new layers must be fitted. Add --data FILE.npz.", key)
        return True
    return False


def set_aside(samples: Samples, seed: int) -> tuple[Samples, Samples]:
    if len(samples.x) < _SET_ASIDE:
        raise SettingError(
            f"--data has {len(samples.x)} samples, and at least {_SET_ASIDE} are needed to fit on some and "
            "compare on others. Give more, or add --holdout.",
            "data",
        )
    order = torch.randperm(len(samples.x), generator=torch.Generator().manual_seed(seed))
    held, rest = order.tensor_split([len(order) // _SET_ASIDE])
    return samples[rest], samples[held]


def same_part(result: Model, settings: Settings) -> Graph:
    assert result.graph is not None
    if settings.until and settings.until not in result.graph.names:
        raise SettingError(
            f"'{settings.until}' has another name in the new model's ONNX graph, so the two cannot be "
            "compared up to it. Give --until the name of a module.",
            "until",
        )
    return graph_of(result, settings) or result.graph


def require_spread(before: Graph, after: Graph, samples: Samples) -> None:
    left = spread_left(*(run_flat(graph, samples.x.reshape(len(samples.x), -1)) for graph in (before, after)))
    if left < _LEAST_SPREAD:
        raise RewriteError(
            f"After the fit the outputs keep {100 * left:.2g}% of their spread, so the model would be little "
            "more than a constant. Raise --limit, or give more --steps."
        )
