"""Whole runs of `lipcheck estimate`, start-up included, and how they grow with depth and input size."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

import lipcheck
from benchmarks.harness import FIRST_RELEASE, ROOT, Row, isolated, print_table, process, release, timed

ESTIMATE = ["-m", "lipcheck", "estimate", "--format", "json"]
CORPUS = ("acasxu_1_1", "arch_tora", "mnistfc_256x2", "cifar_resnet2b", "cgan_32", "vit_pgd")
SVD_SCRIPT = """
import sys, torch
from benchmarks.layer_norms import svd_per_frequency
print([svd_per_frequency(conv) for conv in torch.load(sys.argv[1], weights_only=False)])
"""


def small_model_row() -> Row:
    commands = [[*ESTIMATE, "sample_models/mlp.onnx"], ["-c", "import torch, onnx"]]
    rounds = [[process(*command)[0] for command in commands] for _ in range(7)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return Row(
        "The whole process on a small ONNX MLP", '`python -c "import torch, onnx"`', ours, theirs, at_most=1.3
    )


def resnet_rows(folder: Path) -> Iterable[Row]:
    import timm

    from benchmarks.layer_norms import resnet18_convolutions

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    torch.save(model.state_dict(), folder / "resnet18.pt")
    torch.save(resnet18_convolutions(), folder / "convolutions.pt")
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), folder / "resnet18.onnx", verbose=False)
    by_arch = [*ESTIMATE, str(folder / "resnet18.pt"), "--arch", "timm:resnet18", "--input-shape"]

    theirs, _ = process("-c", SVD_SCRIPT, folder / "convolutions.pt")
    for form, command in [
        ("as ONNX", [*ESTIMATE, str(folder / "resnet18.onnx")]),
        ("by `--arch`", [*by_arch, "1,3,224,224"]),
    ]:
        ours, peak = min(process(*command) for _ in range(2))
        work, peer = f"The whole process on ResNet-18, {form}", "A script that only runs the SVDs"
        yield Row(work, peer, ours, theirs, speedup=2, note=f"peak memory {peak:.2f} GB")
    seconds, peak = process(*by_arch, "1,3,2240,2240")
    yield Row(
        "The whole process on ResNet-18 at 2240x2240",
        "Memory budget",
        peak,
        4,
        at_most=1,
        unit="GB",
        note=f"{seconds:.0f} s",
    )


def interval(path: Path) -> str:
    import lipcheck

    network = lipcheck.estimate(path).network
    return f"[{network.lower:.4g}, {network.upper:.6g}]"


def release_rows(resnet: Path) -> Iterable[Row]:
    """Default `estimate` beside the first release's. The two take turns, as a machine's speed drifts."""
    files = [ROOT / "sample_models/mlp.onnx", ROOT / "sample_models/cnn.onnx", resnet]
    if corpus := os.environ.get("LIPCHECK_CORPUS"):
        files += [Path(corpus).resolve() / f"{name}.onnx" for name in CORPUS]
    with release(FIRST_RELEASE) as old:
        for file in files:
            work, repeats = f"Default `estimate` on {file.name}", 2 if file == resnet else 7
            runs = [
                [isolated(interval, file, tree=t, repeats=repeats) for t in (ROOT, old)] for _ in range(2)
            ]
            (ours, peak, found), (theirs, _, before) = map(min, zip(*runs, strict=True))
            note = f"{found}, the peer's {before}; peak memory {peak:.2f} GB"
            yield Row(f"{work}, in process", FIRST_RELEASE, ours, theirs, at_most=1, note=note)
            rounds = [[process(*ESTIMATE, file, tree=tree)[0] for tree in (ROOT, old)] for _ in range(3)]
            yield Row(f"{work}, as a command", FIRST_RELEASE, *map(min, zip(*rounds, strict=True)), at_most=1)


def depth_rows() -> Iterable[Row]:
    kinds = {
        "dense": (lambda: nn.Linear(256, 256), (1, 256)),
        "convolution": (lambda: nn.Conv2d(32, 32, 3, padding=1), (1, 32, 32, 32)),
    }
    torch.manual_seed(0)
    for name, (layer, shape) in kinds.items():
        models = [
            nn.Sequential(*(step for _ in range(depth) for step in (layer(), nn.ReLU())))
            for depth in (200, 20)
        ]
        deep, shallow = (
            timed(lambda m=m, s=shape: lipcheck.estimate(m, input_shape=s), repeats=2)[0] for m in models
        )
        yield Row(f"200 {name} layers", "20 of them, by lipcheck", deep, shallow, at_most=12)


def rows() -> Iterable[Row]:
    yield small_model_row()
    with tempfile.TemporaryDirectory() as folder:
        yield from resnet_rows(Path(folder))
        yield from release_rows(Path(folder) / "resnet18.onnx")
    yield from depth_rows()


if __name__ == "__main__":
    print_table(rows())
