"""No run, and no command that it prints, loses a file or leaves a constant."""

import shlex
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import lipcheck
from lipcheck import deadline
from lipcheck.measurement.models import open_model
from lipcheck.options.settings import Settings
from lipcheck.remedies.surroundings import require_whole_varying
from tests.models import linear_of


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


def refused(cli, line):
    before, outcome = files(), cli(line)
    assert outcome.code == 2 and files() == before, outcome
    return outcome.err


def next_of(cli, line):
    return [shlex.join(shlex.split(each)[1:]) for each in cli(f"{line} --format json").json.get("next", [])]


def config(text):
    Path("lipcheck.yaml").write_text(text)


def saved(*layers, dtype=torch.float32):
    torch.save(nn.Sequential(*layers).to(dtype).eval(), "m.pt")


def steep():
    return linear_of([[3.0, 0], [0, 2]], [0.3, 0.3])


@pytest.mark.usefixtures("upper_only")
class TestFiles:
    @pytest.mark.parametrize("has_config", [True, False])
    def test_another_model_s_baseline_is_left_alone(self, cli, save_chain, has_config):
        save_chain()
        save_chain("other.pt", second=(9.0, 1.0))
        cli("estimate m.pt -o b.json")
        if has_config:
            config("model: m.pt\nbaseline: b.json\n")
            refused(cli, "check other.pt --update-baseline")
        before, (line,) = files(), next_of(cli, "check other.pt --baseline b.json")
        assert cli(line).code == 0 and files().items() > before.items()

    def test_printed_names_are_new(self, cli, save_chain):
        save_chain()
        save_chain("m.normalized.pt")
        cli("estimate m.pt --certificate c.npz")
        before, lines = files(), next_of(cli, "check m.pt --max-layer 1 --certificate c.npz")
        assert [cli(line).code for line in lines] == [0, 0]
        assert len(files()) == 5 and files().items() > before.items()
        config("max_layer: 1\nmodels: [m.pt, {model: m.pt, norm: inf}]\n")
        first, second = (
            report["next"][1].split()[2] for report in cli("check --format json").json["reports"]
        )
        assert first != second

    @pytest.mark.parametrize(
        "line",
        [
            "estimate other.pt --certificate c.npz",
            "estimate other.pt -o b.json",
            "normalize other.pt --target 1 -o m.pt",
            "normalize m.pt --target 1 --certificate c.npz",
            "estimate m.pt -o other.pt",
            "estimate other.pt --certificate unnamed.npz",
        ],
    )
    def test_files_of_the_config_and_of_another_kind_are_kept(self, cli, save_chain, line):
        save_chain()
        save_chain("other.pt")
        np.savez("unnamed.npz", x=np.zeros((1, 2)), index=np.zeros(1))
        config("model: m.pt\nbaseline: b.json\ncertificate: c.npz\n")
        assert [cli("check --update-baseline --certificate c.npz").code for _ in range(2)] == [0, 0]
        refused(cli, line)

    def test_files_of_the_model_s_code_are_kept(self, cli):
        Path("net.py").write_text(
            "import torch\ndef net():\n    return torch.nn.Linear(2, int(open('hp').read()))"
        )
        for name in ("hp", "helper.py", "notes"):
            Path(name).write_text("2")
        torch.save(nn.Linear(2, 2).state_dict(), "w.pt")
        for name in ("hp", "helper.py"):
            refused(cli, f"estimate w.pt --arch net.py:net -o {name}")
        assert cli("estimate w.pt --arch net.py:net -o notes").code == 0

    def test_a_folder_replaces_one_that_differs_in_weights_alone(self, cli):
        Path("a").mkdir()
        save_file({"fc.weight": 3 * torch.eye(2)}, "a/model.safetensors")
        Path("a/README.md").write_text("a")
        assert [cli(f"normalize a --per-layer --target {target}").code for target in (1, 2)] == [0, 0]
        Path("a.normalized/README.md").write_text("b")
        assert "README.md" in refused(cli, "normalize a --per-layer --target 1")

    def test_a_home_folder_is_expanded(self, cli, save_chain, monkeypatch, tmp_path):
        save_chain()
        monkeypatch.setenv("HOME", str(tmp_path))
        assert cli("check m.pt --baseline ~/b.json --update-baseline -o ~/r.json").code == 0
        assert lipcheck.check("m.pt", baseline="~/b.json") and Path("r.json").exists()

    def test_a_remark_s_path_starts_at_the_config(self, cli, save_chain, monkeypatch):
        save_chain()
        config("model: m.pt\nmax_layer: 1\n")
        Path("sub").mkdir()
        monkeypatch.chdir("sub")
        assert "model: m.normalized.pt" in " ".join(cli("check").out.split())


@pytest.mark.usefixtures("upper_only")
class TestConstants:
    @pytest.mark.parametrize("part", ["--until 0", "--module 0"])
    def test_the_whole_model_is_watched(self, cli, part):
        saved(steep(), nn.Sigmoid(), dtype=torch.bfloat16)
        assert "nearly the same outputs" in refused(cli, f"normalize m.pt {part} --target 0.03")

    def test_a_trained_part_may_not_switch_the_rest_off(self):
        old, new = (
            open_model(nn.Sequential(linear_of([[1.0]], [bias]), nn.ReLU()), Settings.of())
            for bias in (0.0, -9.0)
        )
        with pytest.raises(lipcheck.RewriteError, match="nearly the same"):
            require_whole_varying(old, new, [torch.linspace(-1, 1, 9)[:, None]], 0)

    @pytest.mark.parametrize("name", ["m.pt", "w.pt"])
    def test_layers_that_leave_next_to_nothing_do_not_replace_the_model(self, cli, save_chain, name):
        torch.save(save_chain().state_dict(), "w.pt")
        refused(cli, f"normalize {name} --per-layer --target 0.001 --in-place")
        assert "next to nothing" in cli(f"normalize {name} --per-layer --target 0.001").err

    @pytest.mark.parametrize("command", ["normalize", "finetune"])
    def test_a_model_within_the_tolerance_is_left_alone(self, cli, save_chain, command):
        save_chain()
        config("model: m.pt\ntarget: 5.99999\ntolerance: 1.0e-4\n")
        assert cli(f"{command} --format json").json["changed"] is False


@pytest.mark.usefixtures("upper_only")
class TestRemedies:
    def test_layers_are_scaled_where_the_network_cannot_be(self, cli):
        saved(steep(), nn.GELU())
        lines = next_of(cli, "check m.pt --max-bound 1 --tight")
        assert "--per-layer" in lines[0] and [cli(line).code for line in lines] == [0, 0]
        assert "--per-layer -o" in refused(cli, "normalize m.pt --target 1")

    @pytest.mark.parametrize("line", ["m.pt --data d.npz", "w.pt --arch chain --input-range 0,1"])
    def test_training_is_advised_only_where_it_can_start(self, cli, save_chain, line):
        torch.save(save_chain().state_dict(), "w.pt")
        np.savez("d.npz", x=np.zeros((1, 2)))
        assert next_of(cli, f"check {line} --max-bound 2 --tight")[0].startswith("normalize")

    @pytest.mark.parametrize(
        ("line", "missing"),
        [("m.pt --max-module *=0.5 --tight", "no weights"), ("w.pt --max-layer 0.5", "spectral_norm")],
    )
    def test_no_command_is_printed_that_would_refuse(self, cli, line, missing):
        saved(steep(), nn.ReLU())
        torch.save(nn.Sequential(nn.utils.spectral_norm(steep())).state_dict(), "w.pt")
        outcome = cli(f"check {line} --format json")
        assert outcome.code == 1 and "next" not in outcome.json and missing in outcome.out


def test_tight_gives_a_verdict_on_a_file_without_biases(cli):
    np.savez("m.npz", w1=np.ones((2, 1)), w2=np.ones((3, 2)))
    assert cli("check m.npz --arch chain:relu --max-bound 1 --input-range -1,1 --tight").code == 1


def test_the_models_of_a_config_share_a_timeout(cli, save_chain, monkeypatch, upper_only):
    now, allowed, estimate = [0.0], [], lipcheck.estimate

    def using_it_up(model, **options):
        report = estimate(model, **options)
        allowed.append(deadline.remaining())
        now[0] += allowed[-1]
        return report

    save_chain()
    config("models: [m.pt, m.pt, m.pt]\n")
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setitem(vars(lipcheck), "estimate", using_it_up)
    assert cli("estimate --timeout 9").code == 0 and allowed == pytest.approx([3, 3, 3])


@pytest.mark.parametrize("command", ["normalize", "finetune"])
def test_a_remedy_out_of_time_writes_nothing(cli, save_chain, command, upper_only):
    save_chain()
    assert "--timeout ran out" in refused(cli, f"{command} m.pt --target 2 --input-range 0,1 --timeout 1e-9")
