"""Norms of matrices and convolutions."""

from fractions import Fraction

import torch

from lipcheck.graph import StoredLayer, Unproved
from lipcheck.proof.paths import L1, L2, LINF
from lipcheck.proof.stored import replay_layer, under_padding
from lipcheck.spectral import conv_norm, dense_norm, size_free_conv_norm, top_eigenvalue_bound
from lipcheck.spectral.axis import Ring
from lipcheck.spectral.cholesky import Level, squared_norms
from lipcheck.spectral.fourier import fourier_bound
from lipcheck.spectral.grid import Grid
from lipcheck.spectral.interpolation import InterpolatedGram
from lipcheck.spectral.symbol import tap_mass
from tests.weakening.answers import COVERING_POINTS, tensor
from tests.weakening.build import TURN, line, turning
from tests.weakening.exact import LOOSE, above, mp, norm, rational, sqrt


def matrices(ask):
    for matrix in (TURN, [[0.1, 0.7, -0.2], [0.3, 0.5, 0.9]], [[0.0, -0.3], [0.1, 0.0]], [[0.1, 0.1]] * 2):
        for scale in (1.0, 1e-300, 1e300):
            weight = tensor(matrix) * scale
            yield above(dense_norm(weight, ask()).upper, norm(weight))


def the_least_level_that_passes(ask):
    """A certificate may offer any level, so also the lowest at which a factorisation goes through."""
    for seed in range(4):
        weight = torch.randn(2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        truth = norm(weight)
        for places in (-2, -1, 0, 1, 2, *(2**power for power in range(2, 12))):
            level = tensor(float(truth**2) * (1 + places * 2.0**-52))
            try:
                upper = dense_norm(weight, ask({Level: {"level": level}})).upper
            except Unproved:
                continue
            yield above(upper, truth)
            break


def eigenvalues(ask):
    yield above(top_eigenvalue_bound(tensor([[2.0, 1.0], [1.0, 1.0]]), ask()), (3 + sqrt(5)) / 2)
    yield above(top_eigenvalue_bound(tensor([[-2.0, 1.0], [1.0, -2.0]]), ask()), -1)


def ceilings(_):
    """What lets a member of a family go unchecked."""
    weight = tensor([[0.1, 0.2, 0.3]])
    yield above(squared_norms(weight), (rational(weight) ** 2).sum())
    kernel = tensor([0.1, 0.1]).reshape(1, 1, 1, 2)
    yield above(tap_mass(kernel), rational(0.2) ** 2)
    # The second Gram matrix is diag(4, 0): its mean eigenvalue is 2, and the rest has the length sqrt(8).
    for each, truths in (
        (kernel, [rational(0.2) ** 2]),
        (kernel * tensor([[10.0, 0.0], [0.0, 0.0]])[..., None], [2 + sqrt(8)]),
    ):
        gram = InterpolatedGram(each)
        yield above(gram.on(Grid((1,), (0.0,), (False,))).ceilings + gram.error, truths)


def small_convolutions(ask):
    rows = {"zeros": [[-2, 0], [1, -2]], "replicate": [[-1, 0], [1, -2]], "circular": [[-2, 1], [1, -2]]}
    for mode, matrix in rows.items():
        bound = conv_norm(turning(1.0, -2.0), line((1, 0), mode), (2,), ask())
        yield above(bound.upper, norm(TURN) * norm(matrix))
    yield above(size_free_conv_norm(turning(2.0), line(), ask()).upper, 2 * norm(TURN))
    yield above(size_free_conv_norm(tensor([[[0.1, 0.7]]]), None, ask()).upper, rational([0.1, 0.7]).sum())


def interpolated_symbols(ask):
    yield above(conv_norm(turning(1.0, -2.0), line((1, 0), "circular"), (1024,), ask()).upper, 3 * norm(TURN))
    # On a covering grid the second tap grows by 1 / cos(a), where a is half of the grid's step.
    largest = mp.sqrt(4 + mp.tan(mp.pi / COVERING_POINTS) ** 2)
    yield above(size_free_conv_norm(turning(1.0, 1.0), None, ask()).upper, rational(largest) * norm(TURN))


def transformed_symbols(ask):
    ring = Ring(8, 1, periodic=True)
    yield above(fourier_bound(turning(1.0, -2.0, 4.0)[None], [ring], ask()), 7 * norm(TURN))
    copied = Ring(8, 1, periodic=True, copies=2)
    yield above(fourier_bound(tensor([[[[1.0, 2.0]]]]), [copied], ask()), 3 * sqrt(2))


def stored_layers(ask):
    def upper(op, weight, order, **facts):
        layer = StoredLayer("layer", op, tuple(weight.shape), weight.clone, **facts)
        return replay_layer(layer, weight, order, ask()).upper

    absorbing = tensor([[1.0, 2.0**-60], [0.0, 0.5]])
    yield above(upper("linear", absorbing, LINF), norm(absorbing, "inf"))
    yield above(upper("linear", absorbing.T, L1), norm(absorbing, "inf"))
    yield above(upper("linear", tensor(TURN), L2, error=0.25), norm(TURN) * Fraction(5, 4))
    yield above(upper("conv1d", turning(1.0), L2), norm(TURN))
    # Replicated, the only input is read by both taps.
    kernel = tensor([[[0.1, 0.1]]])
    yield above(upper("conv1d", kernel, L1, geometry=line((1, 0), "replicate")), rational(0.2), LOOSE)
    yield above(upper("conv1d", tensor([[[0.1]]]), L1, geometry=line((1, 1), "replicate")), 3 * rational(0.1))
    yield above(under_padding(0.7, line((1, 1), "replicate"), L1), 3 * rational(0.7))
    yield above(under_padding(0.7, line((1, 1), "replicate"), L2), sqrt(3) * rational(0.7))
