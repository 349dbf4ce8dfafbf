import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from lipcheck.errors import ModelError
from lipcheck.search.norms import levels
from lipcheck.spectral.cholesky import factor_below
from tests.norms import dense_norm, top_eigenvalue_bound


def gaussian(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def svd_norm(weight):
    return np.linalg.svd(weight.double().numpy(), compute_uv=False).max()


def is_positive_definite(rows):
    """Gaussian elimination on fractions."""
    while rows:
        (pivot, *top), *rest = rows
        if pivot <= 0:
            return False
        rows = [[x - first * y / pivot for x, y in zip(row, top, strict=True)] for first, *row in rest]
    return True


def exceeds_norm(limit, weight):
    rows = [[Fraction(x) for x in row] for row in weight.tolist()]
    gram = [[sum(x * y for x, y in zip(a, b, strict=True)) for b in rows] for a in rows]
    square = Fraction(limit) ** 2
    return is_positive_definite(
        [[square * (i == j) - x for j, x in enumerate(r)] for i, r in enumerate(gram)]
    )


@pytest.mark.parametrize(
    "shape",
    [(1, 1), (1, 9), (9, 1), (20, 50), (300, 130), (260, 260), (7, 12, 5), (2, 3, 140, 150), (70, 70_000)],
)
def test_encloses_the_top_singular_value(shape):
    weight = gaussian(*shape)
    bound, truth = dense_norm(weight), svd_norm(weight)
    assert truth * (1 - 1e-7) <= bound.lower <= truth * (1 + 1e-14)
    assert truth * (1 - 1e-14) <= bound.upper <= truth * (1 + 1e-7)


@pytest.mark.parametrize("refine", [False, True])
def test_holds_in_exact_arithmetic(refine):
    for seed in range(30):
        weight = gaussian(4, 6, seed=seed)
        weight = torch.linalg.qr(weight.T).Q.T if seed % 2 else weight
        bound = dense_norm(weight, refine=refine)
        assert exceeds_norm(bound.upper, weight)
        assert not exceeds_norm(bound.lower, weight)


def test_a_large_layer_is_within_a_hundredth_of_a_percent():
    bound = dense_norm(gaussian(1100, 1100, dtype=torch.float32))
    assert bound.lower < bound.upper <= bound.lower * 1.0001


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int8])
def test_narrow_dtypes_are_measured_as_stored(dtype):
    weight = (4 * gaussian(12, 9)).to(dtype)
    assert dense_norm(weight).upper == pytest.approx(svd_norm(weight), rel=1e-12)


@pytest.mark.parametrize("scale", [1e-310, 1e-200, 1e-30, 1e30, 1e200, 1e307])
def test_extreme_scales(scale):
    weight = gaussian(3, 4) * scale
    bound = dense_norm(weight)
    assert exceeds_norm(bound.upper, weight)
    assert not exceeds_norm(bound.lower, weight)
    assert bound.upper / bound.lower < 1 + 1e-10


def test_a_norm_past_the_largest_float_is_infinite_above_only():
    bound = dense_norm(torch.full((3, 3), 1e308, dtype=torch.float64))
    assert 1e308 < bound.lower < bound.upper == math.inf


@pytest.mark.parametrize(
    ("weight", "norm"),
    [
        (torch.eye(300), 1),
        (torch.eye(5)[[3, 0, 4, 1, 2]] * -2, 2),
        (torch.tensor([0.1, -0.7, 1e-300], dtype=torch.float64).diag(), 0.7),
        (torch.tensor([[0.0, 5.0], [0.0, 0.0]]), 5),
        (torch.full((4, 4), 0.25), 1),
        (torch.zeros(3, 4), 0),
        (torch.zeros(0, 4), 0),
        (torch.zeros(2, 3, 0), 0),
    ],
)
def test_simple_matrices_carry_no_margin(weight, norm):
    bound = dense_norm(weight)
    assert bound.upper == norm
    assert norm * (1 - 1e-12) <= bound.lower <= norm


def test_the_integer_bound_sees_an_entry_that_scaling_flushes_to_zero():
    weight = torch.tensor([[2.0**1000, 1e-300]], dtype=torch.float64)
    assert dense_norm(weight).upper > 2.0**1000


def test_refined_orthogonal_layer_lands_on_one():
    bound = dense_norm(torch.linalg.qr(gaussian(64, 64)).Q, refine=True)
    assert 1 - 1e-12 < bound.lower <= bound.upper < 1 + 1e-12


def test_refining_tightens_a_layer_that_needs_lanczos():
    bound = dense_norm(gaussian(200, 200), refine=True)
    assert bound.upper / bound.lower < 1 + 1e-10


def test_one_value_just_above_a_flat_spectrum_is_found():
    left, right = (torch.linalg.qr(gaussian(200, 200, seed=seed)).Q for seed in (1, 2))
    left[:, 0] *= 1 + 1e-6
    assert 1 + 0.999e-6 <= dense_norm(left @ right).upper <= 1 + 1.2e-6


def test_a_wrong_estimate_cannot_lower_the_bound(monkeypatch):
    monkeypatch.setattr(levels, "_top_vector", lambda m, *_: torch.linalg.eigh(m).eigenvectors[:, 0])
    weight = gaussian(6, 10, 10)
    bound = dense_norm(weight)
    assert bound.lower <= svd_norm(weight) <= bound.upper


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_weights_are_refused(bad):
    weight = gaussian(40, 40)
    weight[17, 3] = bad
    with pytest.raises(ModelError, match="NaN or infinite"):
        dense_norm(weight)


def test_repeats_and_leaves_everything_untouched():
    weight = gaussian(150, 150).requires_grad_()
    before, state = weight.clone(), torch.get_rng_state()
    first = dense_norm(weight)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert dense_norm(weight) == first
    skipped = dense_norm(weight, lower=False)
    assert (skipped.lower, skipped.upper) == (None, first.upper)
    assert weight.equal(before)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    ("shape", "shift"), [((1, 1), 0), ((40, 5, 5), 0), ((3, 120, 120), 0), ((9, 6, 6), -50)]
)
def test_top_eigenvalue_of_hermitian_batches(dtype, shape, shift):
    matrices = gaussian(*shape, dtype=dtype)
    matrices = matrices + matrices.mH + shift * torch.eye(shape[-1])
    truth = np.linalg.eigvalsh(matrices.numpy()).max()
    assert truth - 1e-14 * abs(truth) <= top_eigenvalue_bound(matrices) <= truth + 2e-7 * abs(truth)


def test_top_eigenvalue_never_lets_nan_through():
    assert top_eigenvalue_bound(torch.tensor([[1.0, math.nan], [math.nan, 1.0]])) == math.inf


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_proof_ignores_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    weight = gaussian(500, 400, dtype=torch.float32)
    bound = dense_norm(weight.cuda())
    assert bound.lower <= svd_norm(weight) <= bound.upper <= bound.lower * (1 + 1e-6)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_factorization_by_blocks_fails_in_whichever_block_the_level_is_too_low(dtype):
    rows = gaussian(300, 300, dtype=dtype)
    matrices = (rows @ rows.mH / 2000).repeat(4, 1, 1)
    # No entry of the diagonal is too large, so only the links between blocks show the eigenvalue.
    for matrix, (i, j) in zip(matrices[1:], [(0, 1), (3, 150), (70, 299)], strict=True):
        matrix[[i, j], [j, i]] += 1
    factors, failed = factor_below(matrices, 1.0)
    assert failed.tolist() == [False, True, True, True]
    assert torch.allclose(factors[0] @ factors[0].mH, torch.eye(300) - matrices[0], rtol=0, atol=1e-10)
