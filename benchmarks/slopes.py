"""The slope at photos: time against power iteration by `torch.func`, and memory against the number of images.

Run `python -m benchmarks.slopes speed` or `memory` for one of the two.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import count, pairwise
from pathlib import Path
from time import perf_counter

import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torchvision.transforms import RandomResizedCrop

import lipcheck
from benchmarks.harness import Row, print_table, process, timed

MODELS = {"ResNet-18": "resnet18.a1_in1k", "ViT-Tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
PHOTOS = 16
ACCURACY = 1e-3
TOLERANCES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5)

Steps = list[tuple[float, float]]
"""After each step, the estimate and the seconds so far."""


def photos(number: int) -> Iterator[Image.Image]:
    torch.manual_seed(0)
    originals = [Image.fromarray(each) for each in load_sample_images().images]
    return (RandomResizedCrop(256)(originals[place % 2]) for place in range(number))


def power_steps(model: nn.Module, x: Tensor) -> Steps:
    """It goes on until nothing changes, so that any stopping rule can be timed afterwards."""
    start, steps = perf_counter(), Steps()
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):  # Fused attention has no forward mode.
        _, pull = torch.func.vjp(model, x)
        v = torch.randn_like(x)
        for _ in count():
            u = torch.func.jvp(model, (x,), (v / v.norm(),))[1]
            (v,) = pull(u / u.norm())
            steps.append((v.norm().item(), perf_counter() - start))
            if len(steps) > 1 and steps[-1][0] - steps[-2][0] <= TOLERANCES[-1] * steps[-1][0]:
                break
    return steps


def stopped(steps: Steps, tolerance: float) -> tuple[float, float]:
    return next(now for before, now in pairwise(steps) if now[0] - before[0] <= tolerance * now[0])


def speed(label: str, name: str) -> Iterator[Row]:
    model = timm.create_model(name, pretrained=True).eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    x = torch.stack([transform(photo) for photo in photos(PHOTOS)])
    lipcheck.profile(model, data=x[:1]), power_steps(model, x[:1])
    seconds, result = timed(lambda: lipcheck.profile(model, data=x))
    runs = [power_steps(model, sample[None]) for sample in x]
    # Both come from below, so the larger is the nearer.
    truths = [max(ours, steps[-1][0]) for ours, steps in zip(result.slopes, runs, strict=True)]
    error = max(1 - ours / truth for ours, truth in zip(result.slopes, truths, strict=True))
    pairs = list(zip(runs, [(1 - ACCURACY) * truth for truth in truths], strict=True))
    tolerance = next(
        (each for each in TOLERANCES if all(stopped(steps, each)[0] >= enough for steps, enough in pairs)),
        TOLERANCES[-1],
    )
    work = f"{label} at {PHOTOS} photos"
    note = f"slopes {min(truths):.0f} to {max(truths):.0f}; ours are at most {error:.0e} low"
    peer = f"`torch.func`, until a step gains under {tolerance:g}"
    yield Row(work, peer, seconds, sum(stopped(steps, tolerance)[1] for steps in runs), speedup=2, note=note)
    told = sum(next((at for slope, at in steps if slope >= enough), steps[-1][1]) for steps, enough in pairs)
    yield Row(work, "the same, told when it is within 0.1%", seconds, told)


def memory() -> Iterator[Row]:
    name = MODELS["ResNet-18"]
    weights, peaks = hf_hub_download(f"timm/{name}", "model.safetensors"), {}
    for number in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            for place, photo in enumerate(photos(number)):
                photo.save(Path(folder, f"{place}.jpg"))
            peaks[number] = process(
                "-m", "lipcheck", "profile", weights, "--arch", f"timm:{name}", "--data", folder
            )
    (seconds, many), (_, few) = peaks[1000], peaks[100]
    work = "Memory for ResNet-18 at 1,000 photos"
    yield Row(work, "100 photos", many, few, at_most=1.05, unit="GB", note=f"{seconds:.0f} s")
    yield Row(work, "a cap of 4 GB", many, 4, at_most=1, unit="GB")


def rows(*parts: str) -> Iterator[Row]:
    for label, name in MODELS.items() if parts != ("memory",) else ():
        yield from speed(label, name)
    if parts != ("speed",):
        yield from memory()


if __name__ == "__main__":
    print_table(rows(*sys.argv[1:]))
