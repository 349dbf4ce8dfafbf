"""Change one stored tensor at a time: once the real model is past a limit, its file no longer passes."""

import copy
import json
import zipfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import lipcheck
from tests.matrices import networks
from tests.onnx import building

ROOM = 1.2
CHANGES = {
    "grown": lambda tensor: tensor * 300,
    "shrunk": lambda tensor: tensor / 300,
    "negated": lambda tensor: tensor * -300,
    "one entry": lambda tensor: tensor + 300 * (torch.randperm(tensor.numel()) == 0).reshape(tensor.shape),
}


class Subject(NamedTuple):
    tensors: dict
    save: Callable
    """Writes tensors to a path."""
    real: Callable
    """From tensors to the function that they define, and the matrices of its layers."""
    arch: str | None = None
    trust: bool = False


def plain():
    return nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)).double().eval()


def dense():
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3)).double().eval()


def in_parts():
    first = parametrizations.weight_norm(nn.Linear(2, 4))
    second = parametrizations.spectral_norm(nn.Linear(4, 3))
    return (
        nn.Sequential(first, second, prune.random_unstructured(nn.Linear(3, 3), "weight", 0.3))
        .double()
        .eval()
    )


def transposed():
    layer = nn.utils.spectral_norm(nn.ConvTranspose1d(2, 2, 1))
    return nn.Sequential(nn.Unflatten(1, (2, 1)), layer, nn.Flatten()).double().eval()


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(2, 2, dtype=torch.float64)
        self.gain, self.down, self.up = (
            nn.Parameter(torch.rand(shape).double()) for shape in (2, (1, 2), (2, 1))
        )

    def forward(self, x):
        return self.gain * super().forward(x) + x @ (self.up @ self.down).T


def matrix_of(layer):
    x = torch.zeros(1, layer.in_features) if isinstance(layer, nn.Linear) else torch.zeros(1, 2, 1)
    return torch.autograd.functional.jacobian(layer, x.double()).reshape(-1, x.numel())


def of_module(make, save, **options):
    def loaded(tensors):
        (model := make()).load_state_dict(tensors)
        return model

    def real(tensors):
        model = loaded(tensors)
        return model, [matrix_of(each) for each in model if isinstance(each, nn.Linear | nn.ConvTranspose1d)]

    return Subject(dict(make().state_dict()), lambda t, path: save(loaded(t), path), real, **options)


def state(model, path, **options):
    torch.save({"model": model.state_dict(), "epoch": 3}, path, **options)


def safetensors(model, path):
    save_file(model.state_dict(), path)


def sharded_folder(model, path):
    path.mkdir()
    files = {key: f"{key[0]}.safetensors" for key in model.state_dict()}
    for name in set(files.values()):
        save_file({key: each for key, each in model.state_dict().items() if files[key] == name}, path / name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def folder_with_side_file(model, path):
    path.mkdir()
    torch.save(model.state_dict(), path / "pytorch_model.bin")
    save_file({"head.weight": torch.zeros(2, 2)}, path / "head.safetensors")


def stable_baselines(model, path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("policy.pth", "w") as policy:
        torch.save(model.state_dict(), policy)


def exported(model, path):
    with path.open("wb") as stream:
        torch.export.save(torch.export.export(copy.deepcopy(model), (torch.zeros(1, 2).double(),)), stream)


def of_matrices(save, header=None, **options):
    def parts(tensors):
        rows = {key: tensors[key].tolist() for key in header or ()}
        return *([tensors[f"{stem}{n}"].numpy() for n in (1, 2, 3)] for stem in "wb"), *[rows] * bool(header)

    def real(tensors):
        weights, biases, *rows = parts(tensors)
        run = networks.run_nnet if header else networks.run
        return lambda x: run(weights, biases, x, *rows), list(map(torch.tensor, weights))

    arrays = networks.numbered(*networks.layers()) | (header or {})
    tensors = {key: torch.tensor(each, dtype=torch.float64) for key, each in arrays.items()}
    return Subject(tensors, lambda t, path: save(path, *parts(t)), real, **options)


def npz(path, weights, biases):
    with path.open("wb") as stream:
        np.savez(stream, **networks.numbered(weights, biases))


def mat(path, weights, biases):
    networks.save_mat(path, W=networks.cell(weights), b=networks.cell(biases), act=["relu", "relu", "linear"])


def of_onnx(first):
    """The second layer's weight is stored as whole numbers and a scale."""
    nodes = [
        first,
        building.node("BatchNormalization", "h,gamma,beta,mean,var", "n"),
        building.node("PRelu", "n,slope", "r"),
        building.node("DequantizeLinear", "codes,step", "w2"),
        building.node("MatMul", "r,w2"),
    ]
    codes = np.arange(-6, 6, dtype=np.int8).reshape(4, 3)

    def model(tensors):
        return building.model_of(
            nodes, ["N", 2], {k: t.numpy() for k, t in tensors.items()} | {"codes": codes}
        )

    def real(tensors):
        options = onnxruntime.SessionOptions()
        # Optimising would round the activations to whole numbers too.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model(tensors).SerializeToString(), options)
        matrices = [tensors["w1"], tensors["step"] * torch.tensor(codes)]
        return lambda x: torch.tensor(session.run(None, {"x": x.float().numpy()})[0]), matrices

    vectors = {name: torch.rand(4) + 0.5 for name in ("b1", "gamma", "beta", "mean", "var", "slope")}
    tensors = vectors | {"w1": torch.randn(2, 4), "step": torch.tensor(0.1)}
    return Subject(tensors, lambda t, path: building.save(model(t), path), real)


SUBJECTS = {
    "state dict in parts": lambda: of_module(in_parts, state, arch="chain"),
    "transposed kernel": lambda: of_module(transposed, safetensors),
    "adapter": lambda: of_module(lambda: nn.Sequential(Adapted()), safetensors),
    "sharded folder": lambda: of_module(plain, sharded_folder, arch="chain"),
    "folder": lambda: of_module(dense, folder_with_side_file),
    "stable-baselines3": lambda: of_module(dense, stable_baselines, arch="chain:tanh"),
    "pickled module": lambda: of_module(dense, torch.save),
    "nnet": lambda: of_matrices(
        lambda path, *parts: path.write_text(networks.nnet_text(*parts)), networks.HEADER
    ),
    "mat": lambda: of_matrices(mat),
    "npz": lambda: of_matrices(npz, arch="chain:relu"),
    "onnx": lambda: of_onnx(building.node("Gemm", "x,w1,b1", "h")),
    "legacy": lambda: of_module(in_parts, lambda *given: state(*given, _use_new_zipfile_serialization=False)),
    "code": lambda: of_module(plain, safetensors, arch=f"{__file__}:plain"),
    "torchscript": lambda: of_module(
        plain, lambda model, path: torch.jit.script(model).save(path), trust=True
    ),
    "pt2": lambda: of_module(dense, exported, trust=True),
    "fused onnx": lambda: of_onnx(
        building.node("FusedGemm", "x,w1,b1", "h", domain="com.microsoft", activation="Relu")
    ),
}


def truth(subject, tensors):
    """The largest layer norm, and the steepest slope between some pairs of points."""
    function, matrices = subject.real(tensors)
    x = networks.points() * torch.logspace(-3, 0, 40)[:, None]
    y = function(x).detach().double()
    rounding = 1e-5 * y.abs().max()
    slope = (((y[1:] - y[:-1]).norm(dim=1) - rounding) / (x[1:] - x[:-1]).norm(dim=1)).max()
    return {"max_layer": max(torch.linalg.matrix_norm(each, 2) for each in matrices), "max_bound": slope}


def assert_no_wrong_pass(subject, changes, folder):
    options = {"arch": subject.arch, "trust": subject.trust}
    subject.save(subject.tensors, folder / "original")
    report = lipcheck.estimate(folder / "original", **options)
    uppers = [layer.upper for layer in report.layers if layer.kind == "linear"]
    # Limits that the original meets, if it has bounds at all.
    limits = {
        "max_layer": ROOM * (truth(subject, subject.tensors)["max_layer"] if None in uppers else max(uppers))
    }
    limits |= {"max_bound": ROOM * report.network.upper} if report.network.upper else {}
    risen = set()
    for key, tensor in subject.tensors.items():
        for change in changes if tensor.is_floating_point() else ():
            tensors = subject.tensors | {key: CHANGES[change](tensor).to(tensor.dtype)}
            found = truth(subject, tensors)
            if past := [name for name in limits if found[name] > limits[name]]:
                subject.save(tensors, folder / f"{key} {change}")
            for name in past:
                risen.add(name)
                assert not passes(folder / f"{key} {change}", **options, **{name: float(limits[name])}), key
    assert risen == limits.keys()


def passes(path, **options):
    try:
        return lipcheck.check(path, **options).passed
    except lipcheck.errors.ModelError:
        return False


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", SUBJECTS)
def test_no_changed_tensor_slips_through(tmp_path, name):
    assert_no_wrong_pass(SUBJECTS[name](), CHANGES, tmp_path)
