"""Checks a lipcheck certificate for a dense ONNX network, with numpy and onnx alone.

    python check_certificate.py MODEL.onnx CERTIFICATE.npz

It exits 0 if the claim `upper` is proved as the l2 Lipschitz constant over all inputs, 1 if it is not, and 2
for files that it does not cover: anything but a chain of dense layers, scales, shifts and activations.

The proof. Let v be the difference that two inputs at distance 1 cause in a layer's output. We keep a matrix X
with v v' <= X in the semidefinite order, starting from X = I.

- A matrix W takes X to W X W'.
- An activation with slopes in [c - r, c + r] takes v to c v + r w, for some w with |w_i| <= |v_i|. Take any
  diagonal D with D - X positive definite. Then X becomes c (X + X (D - X)^-1 X) c + r^2 D. To see it, note
  that this matrix is the most that (u' (c v + r w))^2 can be, as a quadratic form in u, over all v and w with
  v' X^-1 v + w' D^-1 w - v' D^-1 v <= 1; and the last two terms add up to at most 0.
- At the end, |v|^2 <= t for any t with t I - X positive definite.

Slopes come from plain intervals. lipcheck can narrow them further behind two or more bounded activations, and
this checker then proves a little less than the claim, and says so.

The certificate supplies each D, and nothing else is taken from it. Every step adds an allowance for its own
rounding, by one lemma: if a symmetric E of order n has |E_ij| <= e a_i a_j, then E <= e n diag(a^2).
"""

import math
import sys

import numpy as np
import onnx
from onnx import numpy_helper

SHAPE_ONLY = {"Flatten", "Reshape", "Identity", "Squeeze", "Unsqueeze"}
FLOOR = 1e-200  # More than underflow can lose, as X is kept near 1.


class NotCovered(Exception):
    pass


def error(operations):
    """More than the relative error of that many float64 operations in a row."""
    return (operations + 4) * 2.0**-52


def rectifier(alpha):
    """An activation takes the ends of its inputs' ranges to those of its slopes, and of its values."""

    def ranges(lo, hi):
        slopes = np.where(lo < 0, alpha, 1.0), np.where(hi > 0, 1.0, alpha)
        return *slopes, *(np.where(x > 0, x, alpha * x if alpha else 0.0) for x in (lo, hi))

    if not 0 <= alpha <= 1:
        raise NotCovered("a leaky ReLU's slope must lie in [0, 1]")
    return ranges


def squashing(stretch, shift):
    """f(x) = stretch tanh(stretch x) + shift, whose slope falls with |x|."""

    def ranges(lo, hi):
        nearest, farthest = np.maximum(np.maximum(lo, -hi), 0), np.maximum(-lo, hi)
        least, most = (stretch**2 / np.cosh(stretch * x) ** 2 for x in (farthest, nearest))
        slopes = least * (1 - error(99)), np.minimum(most * (1 + error(99)) + FLOOR, stretch**2)
        return *slopes, *(
            stretch * np.tanh(stretch * x) + shift + s * error(9) for x, s in ((lo, -1), (hi, 1))
        )

    return ranges


ACTIVATIONS = {"Relu": rectifier(0.0), "Tanh": squashing(1.0, 0.0), "Sigmoid": squashing(0.5, 0.5)}


def read_chain(path):
    """The model's steps: ("matrix", W), ("shift", b) or ("activation", its ranges)."""
    graph = onnx.load(path).graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    if len(inputs) != 1 or len(graph.output) != 1:
        raise NotCovered("the model must have one input and one output")
    axes = [axis.dim_value for axis in inputs[0].type.tensor_type.shape.dim]
    if not axes or 0 in axes[1:]:
        raise NotCovered("the input's shape must be stated")
    current, width, steps = inputs[0].name, math.prod(axis or 1 for axis in axes), []
    for node in graph.node:
        options = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if node.domain not in ("", "ai.onnx") or len(node.output) != 1:
            raise NotCovered(f"{node.op_type} is no plain ONNX operator")
        if node.op_type == "Constant" and "value" in options:
            stored[node.output[0]] = numpy_helper.to_array(options["value"])
            continue
        if [name for name in node.input if name and name not in stored] != [current]:
            raise NotCovered(f"the model is no chain at {node.name or node.op_type}")
        constants = [stored[name].astype(np.float64) for name in node.input if name in stored]
        for step in read_node(node.op_type, options, constants, node.input[0] == current, width):
            steps.append(step)
            width = len(step[1]) if step[0] == "matrix" else width
        current = node.output[0]
    if current != graph.output[0].name:
        raise NotCovered("the chain does not end at the output")
    return with_slopes(steps, math.prod(axis or 1 for axis in axes))


def read_node(kind, options, constants, input_first, width):
    """Every value is one vector of `width` entries, so that nothing is broadcast."""

    def fits(constant):
        if constant.size not in (1, width) or (constant.size > 1 and constant.shape[-1] != width):
            raise NotCovered(f"{kind} broadcasts its input")
        return constant.ravel()

    if kind in SHAPE_ONLY and input_first:
        return []
    if kind == "Add" or (kind == "Sub" and input_first):
        return [("shift", fits(constants[0]) * (1 if kind == "Add" else -1))]
    if kind == "Mul":
        return [("matrix", np.diag(fits(constants[0]) * np.ones(width)))]
    if kind == "LeakyRelu":
        return [("activation", rectifier(options.get("alpha", float(np.float32(0.01)))))]
    if kind in ACTIVATIONS:
        return [("activation", ACTIVATIONS[kind])]
    if kind in ("Gemm", "MatMul") and input_first and constants[0].ndim == 2 and not options.get("transA"):
        weight = constants[0] if options.get("transB") else constants[0].T
        plain = options.get("alpha", 1) == options.get("beta", 1) == 1
        if plain and weight.shape[1] == width and all(b.shape[-1:] == (b.size,) for b in constants[1:]):
            return [("matrix", weight), *(("shift", b.ravel() * np.ones(len(weight))) for b in constants[1:])]
    raise NotCovered(f"{kind} is not covered in this form")


def with_slopes(steps, width):
    """Matrices, and for each activation its least and largest slopes, by interval arithmetic."""
    lo, hi, kept = np.full(width, -np.inf), np.full(width, np.inf), []
    for kind, content in steps:
        if kind == "matrix":
            kept.append((kind, content))
            at_lo, at_hi = (np.where(content == 0, 0.0, content * end) for end in (lo, hi))
            least, most = np.minimum(at_lo, at_hi), np.maximum(at_lo, at_hi)
            lo = least.sum(1) - error(len(lo)) * np.abs(least).sum(1)
            hi = most.sum(1) + error(len(hi)) * np.abs(most).sum(1)
        elif kind == "shift":
            lo, hi = lo + content, hi + content
        else:
            least, most, lo, hi = content(lo, hi)
            kept.append((kind, (np.minimum(least, most), np.maximum(least, most))))
        lo, hi = lo - error(1) * np.abs(lo), hi + error(1) * np.abs(hi)
        lo, hi = np.where(lo < np.inf, lo, -np.inf), np.where(hi > -np.inf, hi, np.inf)  # NaN says nothing.
    return kept


def cholesky_below(diagonal, x):
    """L with L L' <= diag(diagonal) - X, whatever the rounding. Raises LinAlgError if there is none."""
    n = len(x)
    factor = np.linalg.cholesky(np.diag(diagonal * (1 - n * error(4 * n))) - x)
    if not np.isfinite(factor).all():
        raise np.linalg.LinAlgError
    return factor


def through_matrix(x, weight):
    """Entry (i, j) of W X W' is a sum of terms that add up to at most a_i a_j, for a = |W| sqrt(diag X)."""
    reach = np.abs(weight) @ np.sqrt(np.diag(x))
    return weight @ x @ weight.T + np.diag(len(weight) * error(2 * len(x)) * reach**2 + FLOOR)


def through_activation(x, slopes, diagonal):
    """An entry whose slope is certain has no w, and needs no entry of D."""
    centre, n, free = (slopes[0] + slopes[1]) / 2, len(x), slopes[0] < slopes[1]
    radius = np.maximum(slopes[1] - centre, centre - slopes[0]) * (1 + error(4))
    rows, diagonal = x[free], np.where(free, diagonal, 0.0)
    factor = cholesky_below(diagonal[free] * (1 - 2 * n * error(4 * n)), rows[:, free])
    solved = np.zeros_like(rows)
    for row in range(len(rows)):  # L B = X, by substitution, whose residual is within rounding of |L| |B|.
        solved[row] = (rows[row] - factor[row, :row] @ solved[:row]) / factor[row, row]
    grown = np.outer(centre, centre) * (x + solved.T @ solved) + np.diag(radius**2 * diagonal)
    return grown + np.diag(2 * n * error(4 * n) * np.diag(grown) + FLOOR)


def log_top(x):
    """The logarithm of a proved t. The eigenvalue only proposes it."""
    level = np.linalg.eigvalsh(x)[-1] * (1 + 4 * len(x) * error(4 * len(x)))
    cholesky_below(np.full(len(x), level), x)
    return math.log(level)


def log_bound(steps, log_multipliers):
    """The logarithm of the squared bound. X is a matrix near 1 times 2^exponent."""
    x, exponent, remaining = None, 0, iter(log_multipliers)
    outside = 0.0
    for kind, content in steps:
        if kind == "matrix":
            x = through_matrix(np.eye(content.shape[1]) if x is None else x, content)
        elif x is None:
            outside += 2 * math.log(max(content[1].max(), FLOOR))
            continue
        elif np.array_equal(*content):
            x = through_matrix(x, np.diag(content[0]))
        else:
            logs = next(remaining, np.zeros(0))
            if logs.shape != (len(x),):
                return math.inf
            x = through_activation(x, content, np.exp(logs - outside - exponent * math.log(2)))
        shift = math.frexp(x.max())[1]
        x, exponent = np.ldexp((x + x.T) / 2, -shift), exponent + shift
    return outside + (0.0 if x is None else log_top(x) + exponent * math.log(2))


def log_product(steps):
    """Likewise for the product of the steps' own constants, which needs no certificate."""
    return sum(log_bound([step], []) for step in steps)


def attempts(certificate):
    """For each attempt, such as `tuned/0`, its multipliers in order."""
    for name in certificate.files:
        if name.endswith("/limits") and name.count("/") == 2:
            keys = (
                f"{name.removesuffix('limits')}{k}/log_multipliers" for k in range(len(certificate.files))
            )
            yield [certificate[key].astype(np.float64) for key in keys if key in certificate.files]


def proved_bound(steps, certificate):
    logs = [log_product(steps)]
    for multipliers in attempts(certificate):
        try:
            logs.append(log_bound(steps, multipliers))
        except np.linalg.LinAlgError:
            print("An attempt's multipliers do not hold.")
    least = min(log for log in logs if not math.isnan(log))
    return math.exp(least / 2) * (1 + error(len(steps)) * (4 + abs(least)))


def main(model_path, certificate_path):
    try:
        certificate = np.load(certificate_path, allow_pickle=False)
        claim = float(certificate["upper"])
        if certificate["version"] not in (1, 2):
            raise NotCovered("the certificate is of another version")
        with np.errstate(all="ignore"):
            bound = proved_bound(read_chain(model_path), certificate)
    except Exception as problem:
        print(f"Cannot check: {problem}")
        return 2
    print(f"Proved {bound!r} for the claim {claim!r}.")
    return 0 if bound <= claim < math.inf else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else print(__doc__) or 2)
