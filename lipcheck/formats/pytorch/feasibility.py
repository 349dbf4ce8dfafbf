"""Whether the constraints of a quadratic programme leave any point. If not, there is no function to bound."""

from __future__ import annotations

import numpy as np

from lipcheck.nn import ConvexQP

_ROUNDING = 1e-11


def is_feasible(layer: ConvexQP) -> bool:
    """A linear programme proposes the point with the most slack, which is then put to the constraints.

    The layer has checked its equalities, and meets them by least squares.
    """
    if layer.G is None or layer.h is None or not (finite := layer.h.isfinite()).any():
        return True
    from scipy.linalg import null_space
    from scipy.optimize import linprog

    G, h = _unit_rows(layer.G[finite].double().numpy(), layer.h[finite].double().numpy())
    origin, free = np.zeros(G.shape[1]), np.eye(G.shape[1])
    if layer.A is not None and layer.b is not None and len(layer.A):
        A, b = _unit_rows(layer.A.double().numpy(), layer.b.double().numpy())
        origin, free = np.linalg.lstsq(A, b, rcond=None)[0], null_space(A)
    rows = np.column_stack([G @ free, G.any(1)])
    room = h - G @ origin
    unit = np.abs(room).max() or 1.0
    limits = [(None, None)] * free.shape[1] + [(None, 1.0)]
    found = linprog(-np.eye(rows.shape[1])[-1], rows, room / unit, bounds=limits).x
    if found is None:
        return False
    z = origin + unit * free @ found[:-1]
    return bool((G @ z - h <= _ROUNDING * (np.abs(G) @ np.abs(z) + np.abs(h))).all())


def _unit_rows(matrix: np.ndarray, side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.linalg.norm(matrix, axis=1)
    lengths[lengths == 0] = 1
    return matrix / lengths[:, None], side / lengths
