"""`certify` beside CROWN from the `bound-propagation` package, which works in float32.

The peer decides one radius, so the first row of each pair times our bounds at that radius alone. The second
times the whole command, with its attack and a radius for each sample, beside the peer bisecting for radii.
Set LIPCHECK_CORPUS to a folder with mnistfc_256x2.onnx to include that model.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from bound_propagation import BoundModelFactory, HyperRectangle
from torch import Tensor, nn

import lipcheck
from benchmarks.harness import Row, print_table, timed
from lipcheck.graph import Graph
from lipcheck.measurement.certifier import certifier_of
from lipcheck.ops import Dense
from lipcheck.options.settings import Settings
from lipcheck.search.robustness.block import Block
from lipcheck.search.robustness.samples import Certifier

SAMPLES = Path(__file__).parents[1] / "sample_models"
BISECTIONS = 6
PEER = "bound-propagation's CROWN"
ALPHA_CROWN = {("mlp", 2, 0.25): 60, ("mlp", "inf", 0.05): 85, ("cnn", 2, 0.1): 39, ("cnn", "inf", 0.02): 10}
"""How many of the first 100 sample digits auto_LiRPA's alpha-CROWN leaves uncertified."""


class Crown:
    """The margins are folded into the last layer, one network for each label, and only lower bounds asked."""

    def __init__(self, graph: Graph) -> None:
        dense = [node.op for node in graph.nodes if isinstance(node.op, Dense)]
        *hidden, (weight, bias) = [(op.weight.tensor, op.bias.tensor) for op in dense if op.bias]
        body = [step for each in hidden for step in (_linear(*each), nn.ReLU())]
        rivals = [torch.arange(len(bias)) != label for label in range(len(bias))]
        heads = [_linear(weight[y] - weight[j], bias[y] - bias[j]) for y, j in enumerate(rivals)]
        self.networks = [BoundModelFactory().build(nn.Sequential(*body, head)) for head in heads]

    def certified(self, x: Tensor, y: Tensor, radius: Tensor) -> Tensor:
        proved = torch.zeros(len(x), dtype=torch.bool)
        for label in y.unique():
            centre, reach = x[y == label].flatten(1).float(), radius[y == label, None]
            lines = self.networks[label].crown(
                HyperRectangle(centre - reach, centre + reach), bound_upper=False
            )
            proved[y == label] = lines.concretize().lower.amin(1) > 0
        return proved

    def radii(self, x: Tensor, y: Tensor, radius: float) -> Tensor:
        """Between 0 and twice the radius, which it tries first."""
        proved = torch.zeros(len(x))
        for step in range(BISECTIONS):
            trial = proved + radius / 2**step
            proved = trial.where(self.certified(x, y, trial), proved)
        return proved


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(*reversed(weight.shape))
    layer.weight.data, layer.bias.data = weight.float(), bias.float()
    return layer


def _decided(certifier: Certifier, x: Tensor, y: Tensor, radius: float) -> Tensor:
    block = Block(certifier, x.flatten(1), y, radius)
    list(block.start(lambda: False))
    list(block.by_lines())
    return block.radii.proved >= radius


@torch.no_grad()
def _compared(path: Path, x: Tensor, y: Tensor | None, radius: float) -> Iterator[Row]:
    model = lipcheck.load(path)
    assert model.graph
    x = x.double().reshape(-1, *model.graph.inputs[0].shape)
    labels = torch.vmap(model.graph.run)(x)[0].flatten(1).argmax(1) if y is None else y
    peer, certifier = Crown(model.graph), certifier_of(model, Settings.of(norm="inf"), x, labels)
    work = f"{path.stem}, {len(x)} samples, l-infinity {radius}"

    ours, mine = timed(lambda: _decided(certifier, x, labels, radius), repeats=3)
    theirs, others = timed(lambda: peer.certified(x, labels, torch.full((len(x),), radius)), repeats=3)
    yield Row(
        f"{work}: decide", PEER, ours, theirs, speedup=2, note=f"{mine.sum()} certified; peer {others.sum()}"
    )

    ours, result = timed(
        lambda: lipcheck.certify(model, data=(x, labels), radius=radius, norm="inf"), repeats=2
    )
    theirs, radii = timed(lambda: peer.radii(x, labels, radius), repeats=2)
    note = f"median radius {np.median(result.radii):.4f}; peer {radii.quantile(0.5):.4f}"
    yield Row(f"{work}: radii", f"{PEER}, {BISECTIONS} bisections", ours, theirs, note=note)
    left = (round(len(x) * (1 - result.certified_accuracy)), len(x) - int(others.sum()))
    yield Row(f"{work}: not certified", PEER, *left, at_most=1, unit="samples")


def rows() -> Iterator[Row]:
    with np.load(SAMPLES / "digits.npz") as digits:
        x, y = torch.from_numpy(digits["x"]), torch.from_numpy(digits["y"])
    yield from _compared(SAMPLES / "mlp.onnx", x, y, 0.02)
    for (name, norm, radius), theirs in ALPHA_CROWN.items():
        result = lipcheck.certify(SAMPLES / f"{name}.onnx", data=(x[:100], y[:100]), radius=radius, norm=norm)
        left, flipped = (
            round(100 * (1 - each)) for each in (result.certified_accuracy, result.attacked_accuracy)
        )
        work = f"{name}, 100 samples, norm {norm}, {radius}: not certified"
        yield Row(work, "alpha-CROWN", left, theirs, unit="samples", note=f"{flipped} are wrong or attacked")
    if folder := os.environ.get("LIPCHECK_CORPUS"):
        # The sample digits in MNIST's frame, labelled by the model itself.
        framed = nn.functional.pad(nn.functional.interpolate(x[:200], 20, mode="bilinear"), [4] * 4)
        yield from _compared(Path(folder) / "mnistfc_256x2.onnx", framed, None, 0.02)


if __name__ == "__main__":
    print_table(rows())
