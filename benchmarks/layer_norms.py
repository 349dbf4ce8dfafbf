"""Proved norms of single layers, beside the estimates that people usually compute."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import Row, isolated, print_table, timed
from lipcheck.graph import ConvGeometry
from tests.norms import Enclosure, conv_norm, dense_norm


@dataclass(frozen=True)
class Conv:
    weight: Tensor
    geometry: ConvGeometry
    size: tuple[int, ...]

    def bound(self, *, lower: bool) -> Enclosure:
        return conv_norm(self.weight, self.geometry, self.size, lower=lower)


def resnet18_convolutions() -> list[Conv]:
    """The convolutions of timm/resnet18.a1_in1k, each with the size it sees in a 224x224 image."""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    found = []
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_pre_hook(
                lambda conv, inputs: found.append(
                    Conv(conv.weight.detach(), ConvGeometry.of(conv), tuple(inputs[0].shape[2:]))
                )
            )
    with torch.no_grad():
        model(torch.zeros(1, 3, 224, 224))
    return found


def svd_per_frequency(conv: Conv) -> float:
    """The usual stride-aware figure in float32, with the savings of a careful script.

    It skips conjugate frequencies, and takes one SVD for a 1x1 kernel.
    """
    (stride, _), ((padding, _), _), taps = conv.geometry.stride, conv.geometry.padding, conv.weight.shape[-1]
    if taps == 1:
        return float(torch.linalg.svdvals(conv.weight.flatten(1)).max())
    split = F.pixel_unshuffle(F.pad(conv.weight, (0, -taps % stride) * 2), stride)
    points = [math.ceil((size + padding) / stride) for size in conv.size]
    return float(torch.linalg.svdvals(torch.fft.rfft2(split, points).permute(2, 3, 0, 1)).max())


def plain_power_iteration(conv: Conv, target: float) -> int:
    """Iterate from noise in float32 until the estimate reaches `target`, which is given away for free."""
    x = torch.randn(1, conv.weight.shape[1], *conv.size, generator=torch.Generator().manual_seed(0))
    stride, padding = conv.geometry.stride, [before for before, _ in conv.geometry.padding]
    for step in range(1, 10_000):
        y = F.conv2d(x / x.norm(), conv.weight, None, stride, padding)
        x = nn.grad.conv2d_input(x.shape, conv.weight, y / y.norm(), stride, padding)
        if x.norm() >= target:
            return step
    raise RuntimeError("Power iteration did not reach the target.")


def resnet_rows() -> Iterable[Row]:
    convs = resnet18_convolutions()
    upper_time, _ = timed(lambda: [conv.bound(lower=False) for conv in convs], repeats=3)
    both_time, bounds = timed(lambda: [conv.bound(lower=True) for conv in convs], repeats=3)
    svd_time, estimates = timed(lambda: [svd_per_frequency(conv) for conv in convs])
    lowers = [bound.lower or 0.0 for bound in bounds]
    ours, theirs = (math.prod(each) / math.prod(lowers) for each in ([b.upper for b in bounds], estimates))
    yield Row(
        "Proved norms of ResNet-18's 20 convolutions",
        "One SVD per frequency, stride-aware, float32",
        upper_time,
        svd_time,
        speedup=8,
        note=f"product of bound / lower: {ours:.3f}, the peer's {theirs:.3f}",
    )
    pairs = list(zip(convs, lowers, strict=True))
    power_time, steps = timed(lambda: [plain_power_iteration(conv, 0.999 * lower) for conv, lower in pairs])
    yield Row(
        "`lower` on those convolutions, on top of `upper`",
        "Plain power iteration to within 0.1% of it",
        both_time - upper_time,
        power_time,
        speedup=5,
        note=f"the peer takes {sum(steps)} steps; `lower` and `upper` together take {both_time:.2f} s",
    )


def estimate_dense(weight: Tensor) -> None:
    from torch import nn

    import lipcheck

    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    lipcheck.estimate(layer)


def dense_rows() -> Iterable[Row]:
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(4096, 4096, generator=generator)
    ours, bound = timed(lambda: dense_norm(weight), repeats=2)
    theirs, _ = timed(lambda: torch.linalg.matrix_norm(weight, 2))
    note = f"upper / lower - 1 = {bound.upper / (bound.lower or 0.0) - 1:.1e}"
    yield Row("Proved norm of a 4096x4096 layer", "`matrix_norm(W, 2)`, float32", ours, theirs, 4, note=note)
    ours, peak, _ = isolated(estimate_dense, weight, repeats=3)
    yield Row("The whole `estimate` of that layer", "`matrix_norm(W, 2)`, float32", ours, theirs, 4)
    yield Row("Its peak memory", "Memory budget", peak, 2, at_most=1, unit="GB")

    weight = weight[:2048, :2048].contiguous()
    orthogonal = torch.linalg.qr(weight).Q.contiguous()
    ours, theirs = (timed(lambda w=w: dense_norm(w), repeats=2)[0] for w in (orthogonal, weight))
    yield Row("An orthogonal 2048x2048 layer", "A Gaussian one, by lipcheck", ours, theirs, at_most=1.5)


def special_kernel_rows() -> Iterable[Row]:
    def seconds(weight: Tensor, groups: int = 1) -> float:
        conv = Conv(weight, ConvGeometry((1, 1), ((1, 1), (1, 1)), (1, 1), groups), (28, 28))
        return timed(lambda: conv.bound(lower=True), repeats=2)[0]

    generator = torch.Generator().manual_seed(0)
    gaussian = torch.randn(128, 128, 3, 3, generator=generator)
    identity = nn.init.dirac_(torch.empty_like(gaussian))
    shifts = torch.eye(9)[torch.arange(128) % 9].view(128, 3, 3)
    orthogonal = torch.linalg.qr(gaussian[..., 0, 0]).Q[..., None, None] * shifts
    usual = seconds(gaussian)
    for name, ours in [
        ("An identity", seconds(identity)),
        ("An orthogonal", seconds(orthogonal)),
        ("A depthwise", seconds(gaussian[:, :1], groups=128)),
    ]:
        yield Row(
            f"{name} 3x3 kernel, 128 channels at 28x28", "A Gaussian one, by lipcheck", ours, usual, at_most=1
        )


def rows() -> Iterable[Row]:
    yield from resnet_rows()
    yield from dense_rows()
    yield from special_kernel_rows()


if __name__ == "__main__":
    print_table(rows())
