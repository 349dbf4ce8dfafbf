import json
import shlex
import shutil
from pathlib import Path

import pytest

from lipcheck.cli import run


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch, samples):
    """Runs a command line beside copies of the sample MLP, and gives its exit code, stdout and stderr."""
    for name in ("mlp.pt", "mlp.onnx", "mlp_state.pt", "digits.npz"):
        shutil.copy(samples / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    return lambda line: (run(shlex.split(line)), *capsys.readouterr())


def files():
    return {path: path.read_bytes() for path in Path().iterdir()}


def test_without_a_layer_it_lists_and_writes_nothing(cli):
    before = files()
    code, out, _ = cli("implicit mlp.onnx")
    assert code == 0 and "3 of 4 linear layers can be replaced" in out and files() == before


@pytest.mark.parametrize("model", ["mlp.pt", "mlp.onnx"])
@pytest.mark.slow
def test_the_other_commands_take_the_result(model, cli):
    code, out, _ = cli(f"implicit {model} --layer '*' --data digits.npz --format json")
    report = json.loads(out)
    assert code == 0 and report["output"] == "mlp.implicit.pt"
    assert report["drift"]["accuracy_after"] == report["drift"]["accuracy_before"] > 0.9
    estimate = json.loads(cli("estimate mlp.implicit.pt --format json")[1])
    assert estimate["network"]["upper"] == report["after"]["network"]["upper"]
    assert estimate["model"]["sha256"] == report["after"]["model"]["sha256"]
    assert cli("check mlp.implicit.pt --max-bound 1")[0] == 1
    assert cli("normalize mlp.implicit.pt --target 1 -o one.pt")[0] == 0
    assert cli("check one.pt --max-bound 1")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("format", ["text", "markdown", "html", "junit"])
def test_a_dry_run_reports_in_every_format(format, cli):
    before = files()
    code, out, _ = cli(f"implicit mlp.pt --layer 3 --dry-run --format {format}")
    assert code == 0 and "Network bound" in out and files() == before


def test_a_config_sets_the_options(cli):
    settings = (
        "layer: ['3', '5']\ncollapse: true\nlimit: 2\nsteps: 3\ndata: digits.npz\nholdout: digits.npz\n"
    )
    Path("lipcheck.yaml").write_text(f"model: mlp.pt\nformat: json\n{settings}")
    (layer,) = json.loads(cli("implicit")[1])["layers"]
    assert layer["replaces"] == ["3", "5"] and layer["upper"] <= 2
    code, _, err = cli("implicit --layer 3")
    assert code == 2 and "lipcheck.yaml:4" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mlp.pt --layer 7", "no activation follows it"),
        ("mlp.pt -o new.pt", "needs --layer"),
        ("mlp.pt --layer 1 -o mlp.pt", "the model itself"),
        ("mlp.pt --layer 1 -o digits.npz", "would mislead"),
        ("mlp.pt --layer 1 -o missing/new.pt", "no folder"),
        ("mlp.pt --layer 1 --data mlp.onnx", "mlp.onnx"),
        ("mlp_state.pt --layer 1", "--arch"),
        ("mlp_state.pt --arch chain --layer 1", "--arch"),
    ],
)
def test_a_mistake_gives_one_message_and_changes_nothing(arguments, message, cli):
    before = files()
    code, out, err = cli(f"implicit {arguments}")
    assert (code, out) == (2, "") and message in " ".join(err.split()) and "Unexpected" not in err
    assert files() == before
