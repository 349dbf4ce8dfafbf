import copy
import math

import torch

NORMS = [2, 1, math.inf]


def jacobians(fn, x):
    """In float64, for each sample with its batch axis."""
    fn = copy.deepcopy(fn).double().eval() if isinstance(fn, torch.nn.Module) else fn
    rows = (torch.autograd.functional.jacobian(fn, one[None].double()) for one in x)
    return [each.reshape(-1, x[0].numel()) for each in rows]


def norms(matrices, norm=2):
    return [torch.linalg.matrix_norm(each, norm).item() for each in matrices]


def true_slopes(fn, x, norm=2):
    return norms(jacobians(fn, x), norm)
