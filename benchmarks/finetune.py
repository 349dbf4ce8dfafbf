"""What five ways to one proved bound keep of a classifier, a controller and a denoiser.

Each method that trains gets the same steps, batch size, inputs and loss. The peers hold every layer at 1 and
multiply the output by the target. Where that leaves the proved bound above it, the output is scaled down.
On the classifier each peer trains at three rates, and its best figure on the test digits counts.
"""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import lipcheck
from benchmarks._finetune_tasks import RADIUS, Loss, Task, classifier, controller, denoiser, train
from benchmarks.harness import Row, print_table
from lipcheck.graph import EVERYTHING
from lipcheck.proof.paths import L2
from lipcheck.training.margins import widen_margins
from lipcheck.training.objective import keep_outputs

STEPS, PEER_RATES, PEER_RATES_ON_MARGINS = 400, (1e-2,), (1e-2, 3e-2, 1e-1)


class Scaled(nn.Module):
    def __init__(self, inner: nn.Module, factor: float) -> None:
        super().__init__()
        self.inner, self.factor = inner, factor

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x) * self.factor


def _loss(task: Task) -> Loss:
    graph = lipcheck.load(task.model, input_shape=task.shape).graph
    wanted = task.model(task.x).detach().flatten(1)
    if task.labels is None:
        objective = keep_outputs(graph, task.x, wanted)
    else:
        ball = {"radius": RADIUS, "norm": L2, "box": EVERYTHING}
        objective = widen_margins(graph, task.x, wanted, task.labels, bound=task.target, **ball)
    return lambda model, rows: objective.evaluate(lambda x: model(x).flatten(1), rows, 0.0)[0]


def _trained(
    task: Task, rate: float, model: nn.Module, export: Callable[[nn.Module], nn.Module]
) -> nn.Module:
    train(Scaled(model, task.target), task.x, _loss(task), STEPS, rate)
    scaled = Scaled(export(model), task.target).eval()
    gate = lipcheck.check(scaled, input_shape=task.shape, max_bound=task.target, tight=True)
    scaled.factor *= min(1, task.target / gate.network.upper)
    return scaled


def _normalize(task: Task) -> nn.Module:
    return lipcheck.normalize(task.model, target=task.target, input_shape=task.shape, tight=True).module


def _constrain(task: Task, rate: float) -> nn.Module:
    model = lipcheck.nn.constrain(copy.deepcopy(task.model), layer_target=1.0, input_shape=task.shape)
    return _trained(task, rate, model, lipcheck.nn.freeze)


def _spectral_norm(task: Task, rate: float) -> nn.Module:
    model = copy.deepcopy(task.model)
    for layer in model[::2]:
        nn.utils.parametrizations.spectral_norm(layer)
    return _trained(task, rate, model, lambda trained: trained)


def _torchlip(task: Task, rate: float) -> nn.Module:
    """As its authors advise: orthogonal layers and GroupSort, from its own initial weights."""
    from deel import torchlip

    def twin(layer: nn.Module) -> nn.Module:
        if isinstance(layer, nn.Linear):
            return torchlip.SpectralLinear(layer.in_features, layer.out_features)
        if isinstance(layer, nn.Conv2d):
            return torchlip.SpectralConv2d(layer.in_channels, layer.out_channels, 3, padding=1)
        return torchlip.GroupSort2()

    return _trained(
        task, rate, torchlip.Sequential(*map(twin, task.model)), lambda model: model.vanilla_export()
    )


TRAINED_PEERS = {"constrain": _constrain, "spectral_norm": _spectral_norm, "deel-torchlip": _torchlip}


def compared(task: Task) -> Iterator[Row]:
    options, rates = {"data": task.x, "keep": "outputs"}, PEER_RATES
    if task.labels is not None:
        options, rates = {"data": (task.x, task.labels), "radius": RADIUS}, PEER_RATES_ON_MARGINS
    ours = lipcheck.finetune(
        task.model, target=task.target, input_shape=task.shape, steps=STEPS, holdout=task.x[:2], **options
    )
    peers = {"normalize": [_normalize(task)]}
    peers |= {name: [peer(task, rate) for rate in rates] for name, peer in TRAINED_PEERS.items()}
    work = f"{task.name}, {ours.before.upper:.3g} to {task.target:g}"
    for unit, cost in task.costs.items():
        note = f"the original has {cost(task.model):.3g}" if task.labels is None else ""
        own = cost(ours.module)
        for name, models in peers.items():
            yield Row(work, name, own, min(map(cost, models)), 1, unit=unit, note=note)


def rows() -> Iterator[Row]:
    for make in classifier, controller, denoiser:
        torch.manual_seed(0)
        yield from compared(make())


if __name__ == "__main__":
    print_table(rows())
