"""The node and model cases that ship in the onnx package. `python -m tests.onnx.backend` counts the outcomes.

Each case is read in up to three forms: with only its first input free and the others stored as weights,
with every real input free, and with none free, which folds it to a constant.
"""

import itertools
import sys
import tempfile
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test import loader

import lipcheck
from lipcheck.errors import ModelError
from lipcheck.formats.onnx.tensors import REALS, is_number
from lipcheck.measurement.measure import measure
from lipcheck.ops import Opaque
from lipcheck.options.settings import Settings
from tests.oracles import jacobian

OUTCOMES = BOUNDED, UNBOUNDED, RUNS, REFUSED, DIFFERS = (
    "right output and a bound",
    "right output and no constant",
    "right output by onnx2torch",
    "refused by name",
    "read otherwise on purpose",
)
DIFFERENT = {
    # As in onnxruntime and torch, a last window that overhangs the padding is averaged over what it covers.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
}
NORMS = ("2", "inf", "1")
MOST_JACOBIAN_ENTRIES = 2**21


def _array(data):
    return numpy_helper.to_array(data) if isinstance(data, TensorProto) else data


@cache
def cases():
    """By name: the model, its inputs and its expected outputs."""
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        found = {case.name: (case.model, *case.data_sets[0]) for case in loader.load_model_tests(kind="node")}
    for case in loader.load_model_tests(kind="simple"):
        folder = Path(case.model_dir)
        data = (sorted(folder.glob(f"test_data_set_0/{side}_*.pb")) for side in ("input", "output"))
        model = onnx.load(folder / "model.onnx")
        del model.graph.input[len(model.graph.input) - len(model.graph.initializer) :]
        found[case.name] = (model, *([*map(onnx.load_tensor, s)] for s in data))
    return {name: (m, [*map(_array, x)], [*map(_array, y)]) for name, (m, x, y) in sorted(found.items())}


def forms(name):
    """For each form of the case, the places of its free inputs."""
    model, inputs, _ = cases()[name]
    types = [item.type.tensor_type.elem_type for item in model.graph.input]
    if not all(map(is_number, types)) or any(x is None for x in inputs):
        return [tuple(range(len(types)))]
    reals = tuple(place for place, dtype in enumerate(types) if dtype in REALS)
    return list(dict.fromkeys([(0,) if types else (), reals, ()]))


def _saved(model, inputs, free, folder):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    for place, (item, x) in enumerate(zip(graph.input, inputs, strict=True)):
        if place not in free:
            graph.initializer.append(numpy_helper.from_array(np.asarray(x), item.name))
        elif isinstance(x, np.ndarray):
            item.CopyFrom(helper.make_tensor_value_info(item.name, item.type.tensor_type.elem_type, x.shape))
    if not free:
        graph.input.append(helper.make_tensor_value_info("spare", TensorProto.FLOAT, [1]))
    onnx.save(copy, folder / "case.onnx")
    return folder / "case.onnx"


def _tensor(array):
    return torch.from_numpy(np.asarray(array).astype(np.float64))


def _assert_outputs(outputs, expected, inputs):
    arrays = [np.asarray(y) for each in expected for y in (each if isinstance(each, list) else [each])]
    coarse = any(np.asarray(x).dtype.name in ("float16", "bfloat16") for x in (*inputs, *arrays))
    tolerance = 2e-2 if coarse else 1e-4
    for ours, theirs in zip(outputs, map(_tensor, arrays), strict=True):
        size = theirs.abs().nan_to_num(0, 0, 0).max().item() if theirs.numel() else 0
        torch.testing.assert_close(
            ours.double(), theirs, rtol=tolerance, atol=tolerance * max(size, 1e-2), equal_nan=True
        )


def _slopes(run, points):
    """The Jacobian's norms. Where it is too large to form, its rows and columns are sampled."""
    inputs, outputs = sum(map(torch.numel, points)), sum(map(torch.numel, run(*points)))
    if inputs * outputs <= MOST_JACOBIAN_ENTRIES:
        matrix = jacobian(run, *points).nan_to_num(0.0, 0.0, 0.0)
        return {norm: torch.linalg.matrix_norm(matrix, float(norm)).item() for norm in NORMS}

    def flat_run(flat):
        parts = flat.split([point.numel() for point in points])
        return torch.cat([y.flatten() for y in run(*map(torch.Tensor.reshape_as, parts, points))])

    flat = torch.cat([point.flatten() for point in points])
    _, pull = torch.func.vjp(flat_run, flat)
    _, push = torch.func.vjp(lambda u: pull(u)[0], torch.zeros(outputs, dtype=torch.float64))
    vector = torch.rand(inputs, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for _ in range(20):
        vector = torch.nn.functional.normalize(pull(*push(vector))[0], dim=0)

    def heaviest(product, size):
        units = (torch.arange(size) == place for place in torch.linspace(0, size - 1, 12).long())
        return max(product(unit.double())[0].abs().sum().item() for unit in units)

    return {"2": push(vector)[0].norm().item(), "inf": heaviest(pull, outputs), "1": heaviest(push, inputs)}


def _is_bounded(model, points):
    """Whether there is a bound, everywhere or near the case's input. Each must reach the Jacobian there."""
    flat = torch.cat([point.flatten() for point in points])
    ordinary = flat.numel() and flat.isfinite().all()
    room = 1e-3 * (1 + flat.abs())
    uppers = []
    for norm, box in itertools.product(NORMS, [None, (flat - room, flat + room)] if ordinary else [None]):
        network = measure(model, Settings.of(input_range=box, norm=norm), observe=False).report.network
        if network.status == "certified":
            uppers.append((norm, network.upper))
        assert network.status == "certified" or network.reasons
    if uppers and ordinary and any(value.size for value in model.graph.outputs):
        slopes = _slopes(model.graph.run, points)
        for norm, upper in uppers:
            assert slopes[norm] <= upper * (1 + 1e-9) + 1e-12, (norm, slopes[norm], upper)
    return bool(uppers)


def outcome(name, free, folder):
    """Raises on a wrong output, on a bound below the Jacobian, and on a refusal that names nothing."""
    proto, inputs, expected = cases()[name]
    # A first axis of length 0 is read as an open batch axis, which some converters write so.
    if name in DIFFERENT or any(getattr(inputs[place], "shape", ())[:1] == (0,) for place in free):
        return DIFFERS
    try:
        model = lipcheck.load(_saved(proto, inputs, free, folder))
    except ModelError as error:
        numbers = [_tensor(x) for x in (*inputs, *expected) if isinstance(x, np.ndarray | np.generic)]
        if "NaN" in str(error) and not all(x.isfinite().all() for x in numbers):
            return REFUSED
        raise
    graph = model.graph
    obstacles = [node for node in graph.nodes if isinstance(node.op, Opaque)]
    if obstacles:
        network = measure(model, Settings.of(), observe=False).report.network
        assert network.status != "certified"
        assert any(node.name in reason for node in obstacles for reason in network.reasons)
    if not all(node.op.fn for node in obstacles):
        return REFUSED
    given = {proto.graph.input[place].name: _tensor(inputs[place]) for place in free}
    points = [given.get(value.name, torch.zeros(1).double()) for value in graph.inputs]
    try:
        # Which side of a jump a number falls on can hang on the float32 arithmetic of the expected output.
        outputs = graph.run(*(map(torch.Tensor.float, points) if "quantize" in name else points))
    except ModelError as error:
        assert any(node.op.label in str(error) for node in obstacles)
        return REFUSED
    _assert_outputs(outputs, expected, inputs)
    if any(node.op.status == "unsupported" for node in obstacles):
        return RUNS
    return BOUNDED if not obstacles and (not free or _is_bounded(model, points)) else UNBOUNDED


def main(patterns):
    counts, failed = Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        for name in cases():
            if patterns and not any(pattern in name for pattern in patterns):
                continue
            for place, free in enumerate(forms(name)):
                try:
                    result = outcome(name, free, Path(folder))
                except Exception as error:
                    failed += 1
                    print(
                        f"FAILED {name} {free}: {type(error).__name__} {' '.join(str(error).split())[:230]}",
                        flush=True,
                    )
                    continue
                counts[result] += place == 0
                if result != BOUNDED:
                    print(f"{result}: {name} {free}", flush=True)
    print(*(f"{counts[result]:5} {result}" for result in OUTCOMES), f"{failed:5} failed", sep="\n")
    return failed


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
