"""The exact constant of a ReLU chain, from each pattern that a linear programme finds room for."""

import numpy as np
from scipy.optimize import linprog
from torch import nn


def has_interior(rows, offsets, bounds):
    """Whether rows x + offsets > 0 somewhere."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    cost = np.append(np.zeros(rows.shape[1]), -1)
    found = linprog(cost, np.hstack([-rows, lengths]), offsets, bounds=[*bounds, (None, 1)])
    return found.status == 0 and found.x[-1] > 1e-9


def jacobians(model, lo=None, hi=None):
    """One for each linear piece on the box."""
    layers = [layer for layer in model if isinstance(layer, nn.Linear)]
    count = layers[0].in_features
    # A piece is an affine map with its offset in the last column, and the inequalities that it holds on.
    pieces = [(np.eye(count, count + 1), np.zeros((0, count + 1)))]
    for layer in layers:
        weight = layer.weight.detach().double().numpy()
        bias = np.zeros((len(weight), count + 1))
        bias[:, -1] = 0 if layer.bias is None else layer.bias.detach()
        pieces = [(weight @ affine + bias, limits) for affine, limits in pieces]
        for neuron in range(0 if layer is layers[-1] else len(weight)):
            pieces = [part for piece in pieces for part in sides(*piece, neuron, [(lo, hi)] * count)]
    return [affine[:, :-1] for affine, _ in pieces]


def sides(affine, limits, neuron, bounds):
    for sign in (1, -1):
        more = np.vstack([limits, sign * affine[neuron]])
        if has_interior(more[:, :-1], more[:, -1], bounds) and (affine[neuron].any() or sign > 0):
            passed = affine.copy()
            passed[neuron] *= sign > 0
            yield passed, more
