import random

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

import lipcheck
from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.matrices import mat_layout
from tests.matrices.networks import cell, layers, numbered, points, run, save_mat

WEIGHTS, BIASES = layers()
CELLS = {"W": cell(WEIGHTS), "b": cell([bias[:, None] for bias in BIASES])}
NAMED = CELLS | {"act_fcns": ["tanh", "tanh", "linear"]}

LAYOUTS = {
    "padded names": NAMED,
    "toolbox names": {
        "weights": cell(WEIGHTS),
        "biases": cell(BIASES),
        "act": cell(["tansig", "TANSIG", "purelin"]),
    },
    "in a struct": {"controller": NAMED},
    "with counts": NAMED | {"layer_sizes": [5, 4, 3], "number_of_neurons": 12, "name": "pendulum"},
    "numbered": numbered(WEIGHTS, BIASES) | {"activation_fcns": ["tanh", "tanh"]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_named_activations_give_a_graph_that_is_written_back(tmp_path, layout):
    path = save_mat(tmp_path / "net", compressed=layout == "in a struct", **LAYOUTS[layout])
    model = lipcheck.load(path)
    torch.testing.assert_close(model.to_module()(points()), run(WEIGHTS, BIASES, points(), torch.tanh))
    first, bias = ("w1", "b1") if layout == "numbered" else ("W1", "b1")
    model.write({first: 0.5, bias: torch.zeros(5)}, out := tmp_path / "out.mat")
    expected = run([WEIGHTS[0] / 2, *WEIGHTS[1:]], [np.zeros(5), *BIASES[1:]], points(), torch.tanh)
    torch.testing.assert_close(lipcheck.load(out).to_module()(points()), expected)
    assert scipy.io.whosmat(out) == scipy.io.whosmat(str(path), appendmat=False)


def test_weights_alone_give_layers_and_a_named_chain_gives_a_graph(tmp_path):
    path = save_mat(tmp_path / "net.mat", weights=cell(WEIGHTS))
    network = lipcheck.estimate(path).network
    assert network.status == "weights-only"
    assert network.product == pytest.approx(np.prod([np.linalg.norm(each, 2) for each in WEIGHTS]), rel=1e-4)
    assert lipcheck.estimate(path, arch="chain:relu").network.upper < 0.9 * network.product
    with pytest.raises(UsageError, match="its own activations"):
        lipcheck.load(save_mat(path, **NAMED), arch="chain:relu")


def test_more_than_nine_layers_keep_their_order(tmp_path):
    weights, biases = layers((2,) * 12)
    path = save_mat(tmp_path / "net.mat", W=cell(weights), b=cell(biases))
    module = lipcheck.load(path, arch="chain:tanh", side="Wx").to_module()
    torch.testing.assert_close(module(points()), run(weights, biases, points(), torch.tanh))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (NAMED | {"scale_factor": 11.0}, "scale_factor"),
        (NAMED | {"output_size": 2.5}, "output_size"),
        (NAMED | {"act_fcns": ["relu", "leakyrelu", "linear"]}, "'leakyrelu'"),
        (NAMED | {"act_fcns": ["relu"]}, "1 activations for 3 layers"),
        (NAMED | {"b": cell(BIASES[::-1])}, "b1"),
        (NAMED | {"W": cell([WEIGHTS[0], WEIGHTS[2], WEIGHTS[1]])}, "do not follow"),
        (NAMED | {"W": cell([each * 1j for each in WEIGHTS])}, "complex matrix"),
        (NAMED | {"other": CELLS}, "another network"),
        ({"W": scipy.sparse.eye(3).tocsc()}, "sparse"),
        ({"note": "nothing"}, "no matrix"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, variables, message):
    with pytest.raises(ModelError, match=message):
        lipcheck.load(save_mat(tmp_path / "net.mat", **variables))


def test_a_file_that_swells_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(mat_layout, "MOST_BYTES", 10_000)
    with pytest.raises(ModelError, match="limit"):
        lipcheck.load(save_mat(tmp_path / "net.mat", compressed=True, W=np.zeros((100, 100))))


def test_version_7_3_is_told_how_to_save(tmp_path):
    (path := tmp_path / "net.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    with pytest.raises(ModelError, match="-v7"):
        lipcheck.load(path)


@pytest.mark.parametrize("count", [150, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_damaged_file_is_read_or_gets_one_error(tmp_path, count):
    """scipy alone crashes the process on some of these."""
    path, chance, refused = tmp_path / "net.mat", random.Random(0), 0
    sound = save_mat(path, controller=NAMED).read_bytes()
    for _ in range(count):
        data = bytearray(sound)
        data[chance.randrange(32, len(data) // 4) * 4 + chance.choice([0, 0, 1, 2, 3])] ^= (
            1 << chance.randrange(8)
        )
        path.write_bytes(data[: chance.choice([None, None, None, chance.randrange(1, len(data))])])
        try:
            lipcheck.load(path)
        except ModelError:
            refused += 1
    assert count / 4 < refused < count
