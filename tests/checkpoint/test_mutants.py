"""A damaged sample model gets one error or a sound verdict: never a traceback, nor a pass without proof."""

import json
import random
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from lipcheck.cli import run

KINDS = ["mlp.pt", "mlp_state.pt", "legacy.pt", "mlp.safetensors"]
LAYER_LIMIT, NETWORK_LIMIT = 5.0, 130.0


def original(kind, samples, path):
    state = torch.load(samples / "mlp_state.pt")
    if kind == "legacy.pt":
        torch.save(state, path, _use_new_zipfile_serialization=False)
    elif kind == "mlp.safetensors":
        save_file(state, path)
    else:
        path.write_bytes((samples / kind).read_bytes())
    return path.read_bytes()


def mutated(data, chance):
    """Half of the changes fall near the start, where a file describes its tensors."""
    data = bytearray(data)
    place = chance.randrange(min(len(data), chance.choice([1000, len(data)])))
    match chance.randrange(6):
        case 0:
            del data[place : place + chance.choice([1, 8, len(data)])]
        case 1:
            data[place : place + 4] = chance.choice([bytes(4), b"\xff" * 4, chance.randbytes(4)])
        case _:
            data[place] ^= 1 << chance.randrange(8)
    return data


def write_mutant(whole, path, chance):
    """Most mutants of a zip are changed inside it, or its checksums would catch them."""
    path.write_bytes(whole)
    if not zipfile.is_zipfile(path) or chance.random() < 0.2:
        path.write_bytes(mutated(whole, chance))
        return
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (name,) = chance.choices(list(members), [12 if name.endswith(".pkl") else 1 for name in members])
    with zipfile.ZipFile(path, "w") as archive:
        for each, data in members.items():
            archive.writestr(each, mutated(data, chance) if each == name else data)


def reloaded(path):
    """Never by the full unpickler, which allocates whatever a damaged index asks for."""
    with torch.serialization.safe_globals([nn.Sequential, nn.Flatten, nn.Linear, nn.ReLU]):
        return torch.load(path, "cpu")


def assert_within_limits(kind, path, report):
    """By torch's own loader, an SVD and autograd."""
    if kind == "mlp.pt":
        model = reloaded(path).double().eval()
        for x in torch.randn(5, *report["input_shapes"]["input"], dtype=torch.float64):
            jacobian = torch.autograd.functional.jacobian(model, x).reshape(-1, x.numel())
            assert torch.linalg.matrix_norm(jacobian, 2) <= report["network"]["upper"] <= NETWORK_LIMIT
        return
    state = load_file(path) if kind == "mlp.safetensors" else reloaded(path)
    for check in report["checks"]:
        weight = state.get(f"{check['layer']}.weight", state.get(check["layer"]))
        assert torch.linalg.matrix_norm(weight.double(), 2) <= check["upper"] * (1 + 1e-12) <= LAYER_LIMIT


@pytest.mark.parametrize("rounds", [25, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_mutants(kind, rounds, samples, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, chance, codes = tmp_path / kind, random.Random(rounds), set()
    whole = original(kind, samples, path)
    limit = f"--max-bound={NETWORK_LIMIT}" if kind == "mlp.pt" else f"--max-layer={LAYER_LIMIT}"
    for _ in range(rounds):
        write_mutant(whole, path, chance)
        codes.add(code := run(["check", kind, limit, "--format", "json"]))
        out, err = capsys.readouterr()
        if code == 2:
            assert (out, err[:7]) == ("", "error: ")
            assert "Unexpected" not in err
        elif code == 0:
            assert_within_limits(kind, path, json.loads(out))
    assert codes >= {0, 2}
