import json
import os
import socket
import subprocess
import sys

import pytest
from torch.distributed import TCPStore

import lipcheck
from lipcheck.cli import run
from lipcheck.ranks import owners
from tests.reports import report

LIPCHECK = ["-m", "lipcheck"]
DIES = [
    "-c",
    "import os, lipcheck.cli; lipcheck.estimate = lambda *_, **__: os._exit(9); lipcheck.cli.main()",
]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(*commands):
    job = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, *command], env=os.environ | job | {"RANK": str(rank)}, **pipes)
        for rank, command in enumerate(commands)
    ]
    try:
        return [(*rank.communicate(timeout=90), rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_work_is_shared_by_cost():
    assert owners([1, 9, 4, 4], 2) == [1, 0, 1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_rank_zero_writes_the_report_of_a_single_process(samples):
    command = [*LIPCHECK, "estimate", str(samples / "cnn.onnx"), "--format", "json"]
    (output, _, first), (silence, _, second) = run_ranks(command, command)
    assert (first, second, silence) == (0, 0, "")
    assert json.loads(output) == lipcheck.estimate(samples / "cnn.onnx").to_dict()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_rank_that_dies_fails_the_run(samples):
    command = ["estimate", str(samples / "mlp.onnx")]
    (output, errors, code), _ = run_ranks([*LIPCHECK, *command], [*DIES, *command])
    assert (code, output) == (2, "") and "Traceback" not in errors


@pytest.mark.parametrize("rank", ["0", "1"])
@pytest.mark.parametrize("job", ["over", "running", "running under torchrun"])
def test_a_rank_without_fellows_works_alone(rank, job, monkeypatch, capsys):
    port = free_port()
    store = job != "over" and TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    inherited = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "RANK": rank}
    for name, value in (inherited | {"TORCHELASTIC_USE_AGENT_STORE": str("torchrun" in job)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("lipcheck.cli.ranks.WAIT_SECONDS", 0.1)
    monkeypatch.setitem(vars(lipcheck), "estimate", lambda *_, **__: report())
    for _ in range(2):  # The second run must not count the first as a fellow.
        assert run(["estimate", "m.pt"]) == 0
        out, err = capsys.readouterr()
        assert "certified" in out and "works alone" in err
    del store


@pytest.mark.slow
@pytest.mark.parametrize("command", ["estimate", "normalize --target 1 --dry-run"])
def test_torchrun_gives_one_report(command, samples):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = [*command.split(), str(samples / "mlp.onnx"), "--format", "json"]
    done = subprocess.run(
        [sys.executable, *launch, f"--master-port={free_port()}", *LIPCHECK, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0 and "works alone" not in done.stderr
    assert json.loads(done.stdout)["schema"] == 1
