"""Limits on slopes and outputs, and properties, beside dense samples of the module itself."""

import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import max_pool1d, relu

import lipcheck
from lipcheck import budget
from lipcheck.cli import run
from lipcheck.formats.vnnlib import read_property
from lipcheck.measurement.requirements import decide_requirements
from lipcheck.options.settings import Settings
from lipcheck.proof.certificate import Certificate
from lipcheck.requirements import Requirement
from tests.models import Lambda, linear_of, random_mlp
from tests.network.test_sharing import LIPCHECK, run_ranks
from tests.second_device import second_device
from tests.seeds import seeds

INF = math.inf
ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.LeakyReLU, nn.GELU, nn.Hardtanh]


@pytest.fixture(autouse=True)
def short_searches(monkeypatch, tmp_path):
    monkeypatch.setattr(budget, "DECISION_WORK", 2e10)
    monkeypatch.setattr(budget, "CASE_SEARCH", (2e8, 256, 16, 12))
    monkeypatch.chdir(tmp_path)


def verdicts(model, inputs=1, run=lipcheck.check, **options):
    checks = run(model, input_shape=(1, inputs), **options).checks
    return [check.verdict for check in checks if check.name != "certificate"]


def surface(seed):
    """A network on the square, with its outputs and Jacobians on a fine grid."""
    model = random_mlp(2, 8, 8, 2, activation=ACTIVATIONS[seed % 5], seed=seed).double()
    for layer in model[::2]:
        layer.weight.data *= 3
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 150).double()] * 2)
    return model, grid, model(grid).detach(), torch.vmap(torch.func.jacrev(model))(grid * (1 - 1e-9)).detach()


def written(unsafe, inputs=2, outputs=2, ends=(-1, 1)):
    lines = [
        f"(declare-const X_{i} Real)(assert (>= X_{i} {ends[0]}))(assert (<= X_{i} {ends[1]}))"
        for i in range(inputs)
    ]
    lines += [f"(declare-const Y_{i} Real)" for i in range(outputs)]
    Path("p.vnnlib").write_text("\n".join([*lines, f"(assert {unsafe})"]))
    return "p.vnnlib"


@pytest.mark.parametrize("seed", seeds(5))
def test_limits_just_outside_the_samples_pass_and_just_inside_are_violated(seed):
    model, _, y, slopes = surface(seed)
    seen = {"output_range": ("1", y[:, 1], 0.01), "slope_range": ("0/1", slopes[:, 0, 1], 0.3)}
    for option, (name, values, spare) in seen.items():
        lo, hi, width = values.min().item(), values.max().item(), (values.max() - values.min()).item()
        options = {"input_range": (-1, 1), "certificate": "c.npz"}
        wide = {option: {name: (lo - spare * width, hi + spare * width)}}
        assert (
            verdicts(model, 2, **wide, **options)
            == verdicts(model, 2, lipcheck.verify, **wide, **options)
            == ["pass"]
        )
        for ends in ((lo + 1e-3 * width, INF), (-INF, hi - 1e-3 * width)):
            assert verdicts(model, 2, lipcheck.verify, **{option: {name: ends}}, **options) == ["unproved"]
            assert verdicts(model, 2, **{option: {name: ends}}, input_range=(-1, 1)) == ["violated"]


@pytest.mark.parametrize("seed", seeds(3))
def test_signed_gains_and_output_ranges_hold_and_come_close(seed):
    model, _, y, slopes = surface(seed)
    report = lipcheck.estimate(model, input_range=(-1, 1), gains=True, gap=0.05)
    for found, seen, spare in ((report.gains, slopes, 0.3), (report.outputs, y, 0.06)):
        lo, hi = (torch.tensor(end, dtype=torch.float64) for end in (found.min, found.max))
        room = torch.stack([seen.amin(0) - lo, hi - seen.amax(0)])
        assert room.min() >= 0 and room.max() <= spare * seen.abs().max()


@pytest.mark.parametrize("seed", seeds(4))
def test_a_property_that_mixes_conditions_inputs_and_cases(seed):
    model, x, y, _ = surface(seed)
    middle = y[:, 1].median().item()
    meets = (y[:, 1] >= middle) & (x.sum(1) <= 0.5) | (x[:, 0] >= 0.9)
    values = y[:, 0] - 0.5 * x[:, 1]
    top, width = values[meets].max().item(), (values.max() - values.min()).item()
    cases = f"(or (and (>= Y_1 {middle:.17f}) (<= (+ X_0 X_1) 0.5)) (>= X_0 0.9))"
    for spare, verdict, replayed in ((0.03, "pass", "pass"), (-0.001, "violated", "unproved")):
        options = {"property": written(f"(and {cases} (> (- Y_0 (* 0.5 X_1)) {top + spare * width:.17f}))")}
        saved = {"certificate": "c.npz"} if verdict == "pass" else {"witness": "w.npz"}
        assert verdicts(model, 2, **options, **saved) == [verdict]
        assert verdicts(model, 2, lipcheck.verify, certificate="c.npz", **options) == [replayed]
    point = torch.tensor(np.load("w.npz")["x"])
    assert model(point)[0, 0] - 0.5 * point[0, 1] > top - 0.001 * width


@pytest.mark.parametrize("seed", seeds(2))
def test_no_damage_to_a_tree_proves_a_false_limit(seed):
    model, _, y, _ = surface(2 * seed)
    top, options = y[:, 0].max().item(), {"input_range": (-1, 1), "certificate": "c.npz"}
    assert verdicts(
        model, 2, output_range={"0": (-INF, top + 0.01 * y[:, 0].std().item() + 0.02)}, **options
    ) == ["pass"]
    saved = Certificate.load("c.npz")
    tree = saved.answers["outputs/tree"]
    assert len(tree["parent"])
    for name, array in tree.items():
        for damaged in (array.flip(0), array[:-1], -array, array * 7 + 1):
            answers = {**saved.answers, "outputs/tree": {**tree, name: damaged}}
            Certificate(answers).save("c.npz")
            assert verdicts(model, 2, lipcheck.verify, output_range={"0": (-INF, top - 1e-6)}, **options) == [
                "unproved"
            ]


def test_many_inputs_are_decided_by_cutting_neurons():
    """A sum of ReLUs is the largest sum over a subset of their inputs."""
    torch.manual_seed(0)
    first = torch.randn(6, 40)
    model = nn.Sequential(linear_of(first), nn.ReLU(), linear_of([[1, 1, 1, 1, 1, 1]])).double()
    patterns = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 6).double()
    truth = (patterns @ first.double()).abs().sum(1).max().item()
    for share, verdict in ((1 + 1e-4, "pass"), (1 - 1e-4, "violated")):
        assert verdicts(model, 40, output_range={"0": (-INF, share * truth)}, input_range=(-1, 1)) == [
            verdict
        ]


def rising(*layers):
    model = nn.Sequential(*layers).eval()
    for weight in model.parameters():
        weight.data.abs_()
    return model


TIES = {
    "signs": (rising(nn.Linear(1, 8), nn.ReLU(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)), None),
    "maxima": (
        rising(nn.Linear(1, 64), Lambda(lambda x: max_pool1d(x[:, None], 4)[:, 0].amin(1, True))),
        None,
    ),
    "sorting": (rising(nn.Linear(1, 16), Lambda(lambda x: x.sort(1).values), nn.Linear(16, 1)), None),
    "square": (Lambda(lambda x: x**2 + x**3), (0, 30)),
    "cancelling": (Lambda(lambda x: 0.3 * relu(x) - 0.3 * relu(x - 1)), (-2, 2)),
    "kink on a face": (nn.Sequential(linear_of([[0.7], [-0.7]]), nn.ReLU(), linear_of([[1, 1]])), (0, 1)),
}
NAMES = "Tanh Sigmoid ELU SELU CELU Softplus Softsign LogSigmoid ReLU6 Hardsigmoid LeakyReLU Softshrink"
CURVES = [getattr(nn, name) for name in NAMES.split()]


@pytest.mark.parametrize(
    ("model", "region"),
    [*TIES.values(), *((rising(nn.Linear(1, 4), f(), nn.Linear(4, 1)), None) for f in CURVES)],
    ids=[*TIES, *(f.__name__ for f in CURVES)],
)
def test_a_slope_of_exactly_zero_is_proved(model, region):
    options = {"input_range": region, "certificate": "c.npz", "increasing": "0"}
    assert verdicts(model, **options) == verdicts(model, run=lipcheck.verify, **options) == ["pass"]


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(linear_of([[1], [1]], [0, -1]), nn.ReLU(), linear_of([[1, -1 - 2**-23]])),
        nn.Sequential(linear_of([[1e-20]]), linear_of([[-1e-20]])),
        Lambda(lambda x: torch.maximum(x, -1e-30 * x)),
        nn.GELU(),
    ],
)
def test_the_least_fall_is_no_pass(model):
    assert verdicts(model, increasing="0", input_range=(-2, 2)) != ["pass"]


@pytest.mark.parametrize(
    ("model", "ends"),
    [
        (Lambda(lambda x: 2.5 * x.tanh() + 0.5), (-2, 3)),
        (nn.Sequential(linear_of([[1], [-1]]), nn.Sigmoid(), linear_of([[0.25, 0.5]])), (0, 0.75)),
        (Lambda(lambda x: (x * x).clamp(max=3)), (0, 3)),
    ],
)
def test_an_actuator_s_own_limits_are_proved_for_all_inputs(model, ends):
    assert verdicts(model, output_range={"0": ends}) == ["pass"]
    for inside in ((math.nextafter(ends[0], INF), INF), (-INF, 0.5 * ends[1])):
        assert verdicts(model, output_range={"0": inside}) != ["pass"]


@pytest.mark.parametrize(
    ("unsafe", "verdict"),
    [
        ("(< Y_0 0)", "pass"),
        ("(<= Y_0 0)", "violated"),
        ("(not (<= Y_0 1))", "pass"),
        ("(= Y_0 1)", "violated"),
        ("true", "violated"),
    ],
)
def test_strictness_decides_at_a_tie(unsafe, verdict):
    assert verdicts(nn.ReLU(), property=written(unsafe, 1, 1)) == [verdict]


def test_a_violation_that_the_dtype_cannot_show_is_unproved():
    """The dip lies between two numbers of float32."""
    model = Lambda(lambda x: relu(1 - 2.0**30 * ((x - 0.5) - 2.0**-27).abs()))
    (check,) = lipcheck.check(
        model, input_shape=(1, 1), input_range=(0, 1), output_range={"0": (0, 0.5)}
    ).checks
    assert check.verdict == "unproved" and "dtype" in check.obstacle


def test_version_2_and_what_cannot_be_checked():
    head = "(vnnlib-version <2.0>)(declare-network f (declare-input X float32 [1,2])"
    box = "".join(f"(assert (>= X[0,{i}] 0.0))(assert (<= X[0,{i}] 1.0))" for i in (0, 1))
    for hidden, unsafe, outcome in (
        ("", "(>= Y[0,1] 2.5)", "pass"),
        ("", "(>= Y[0,1] 1.5)", "violated"),
        ("", "(>= (* Y[0,1] Y[0,0]) 9)", "not linear"),
        ('(declare-hidden H float32 [1] "h")', "(>= H[0] 9)", "neither an input nor an output"),
    ):
        Path("p.vnnlib").write_text(f"{head}{hidden}(declare-output Y float32 [1,2])){box}(assert {unsafe})")
        try:
            assert verdicts(linear_of([[3, 3], [1, 1]]), 2, property="p.vnnlib") == [outcome]
        except lipcheck.LipcheckError as error:
            assert outcome in str(error)


@pytest.mark.parametrize("until", [None, "w1", "w2"])
def test_a_file_without_its_last_bias_has_no_output_range(until):
    np.savez("m.npz", w1=np.ones((2, 1)), w2=np.ones((1, 2)))
    (check,) = lipcheck.check("m.npz", arch="chain:tanh", output_range={"0": (-9, 9)}, until=until).checks
    assert check.verdict == "unproved" and "biases" in check.obstacle


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    "model",
    [
        Lambda(lambda x: 1e4 * x if x.max() > 50 else x),
        Lambda(lambda x: x * x.sum().item()),
        Counting().eval(),
        Lambda(lambda x: (x - 65).log().tanh()),
        Lambda(lambda x: (-x).sqrt().sigmoid()),
        Lambda(lambda x: (x - 65) / (x - 65).norm()),
        Lambda(lambda x: (x + torch.tensor([-INF])).softmax(1)),
        Lambda(lambda x: (x + torch.tensor([-INF])).sin()),
        Lambda(lambda x: (x[:, :0].mean(1) + x[:, 0]).tanh()),
    ],
)
def test_one_trace_or_a_nan_proves_no_range(model):
    limits = {"output_range": {"0": (-1000, 1000)}, "property": written("(>= Y_0 1000)", 1, 1, (60, 70))}
    assert "pass" not in verdicts(model, input_range=(60, 70), **limits)
    assert lipcheck.estimate(model, input_shape=(1, 1), input_range=(60, 70), gains=True).outputs is None


@pytest.mark.parametrize(
    ("declared", "fits"),
    [
        ([("A", "1,2,3", '"z"'), ("B", "6", '"a"')], True),
        ([("A", "6", ""), ("B", "1,2,3", "")], True),
        ([("A", "1,2,3", '"a"'), ("B", "1,2,3", '"z"')], False),
        ([("a", "1,2,3", ""), ("z", "1,2,3", "")], False),
        ([("A", "1,2,3", '"z"'), ("B", "1,2,3", '"b"')], False),
        ([("A", "1,3,2", ""), ("B", "1,2,3", "")], False),
        ([("A", "4", ""), ("B", "8", "")], False),
    ],
)
def test_declared_tensors_must_be_the_model_s(declared, fits):
    class Difference(nn.Module):
        def forward(self, z, a):
            return (z - a)[:, 0, :1]

    lines = [f"(declare-input {name} float32 [{shape}] {node})" for name, shape, node in declared]
    lines = ["(declare-network f", *lines, "(declare-output Y float32 [1]))(assert (>= Y[0] 2))"]
    for name, shape, _ in declared:
        places = np.ndindex(*map(int, shape.split(",")))
        lines += [f"(assert (<= 0 {name}[{','.join(map(str, place))}] 1))" for place in places]
    Path("p.vnnlib").write_text("".join(lines))
    for options in ({"property": "p.vnnlib"}, {"input_range": "p.vnnlib", "max_bound": 2}):
        if fits:
            assert lipcheck.check(Difference(), input_shape=[(1, 2, 3)] * 2, **options).passed
        else:
            with pytest.raises(lipcheck.LipcheckError, match="declares the inputs"):
                lipcheck.check(Difference(), input_shape=[(1, 2, 3)] * 2, **options)


def test_a_witness_that_the_dtype_rounds_out_of_the_range_is_none():
    assert verdicts(linear_of([[1]]).half(), input_range=(1000.1, 1000.2), output_range={"0": (0, 5)}) == [
        "unproved"
    ]


@pytest.mark.slow
def test_verdicts_do_not_depend_on_the_device():
    model, _, y, slopes = surface(0)
    limits = [
        Requirement(output=0, input=None, lo=-INF, hi=y[:, 0].max().item() + 0.05),
        Requirement(output=0, input=1, lo=1.3 * slopes[:, 0, 1].min().item(), hi=INF),
    ]
    prop = read_property(Path(written(f"(and (>= Y_0 Y_1) (>= Y_1 {y.amin(1).max().item() + 0.05:.9f}))")))
    loaded, settings = lipcheck.load(model), Settings.of(input_range=(-1, 1))
    with torch.no_grad(), second_device() as name:
        found = decide_requirements(loaded, replace(settings, device=name), limits, prop)
    assert [each.verdict for each in (*found.decisions, found.of_property)] == ["pass"] * 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ranks_share_the_trees(samples):
    command = [
        *LIPCHECK,
        "check",
        str(samples / "controller.pt"),
        "--input-range",
        "-1,1",
        "--format",
        "json",
    ]
    command += [
        "--output-range",
        "0=-2.5,2.5",
        "--slope-range",
        "0/*=-9,9",
        "--decreasing",
        "0",
        "--timeout",
        "60",
    ]
    command += ["--property", str(Path(written("(>= Y_0 2.5)", 2, 1)).resolve())]
    (output, _, first), (silence, _, second) = run_ranks(command, command)
    assert (first, second, silence) == (1, 1, "")
    assert [each["verdict"] for each in json.loads(output)["checks"]] == [
        "pass",
        "pass",
        "violated",
        "pass",
        "pass",
    ]


def test_a_mask_that_hides_a_whole_row_leaves_no_bound():
    for mask, status in (([0, -INF], "certified"), ([-INF, -INF], "unsupported")):
        model = Lambda(lambda x, m=mask: (x + torch.tensor(m)).softmax(1))
        assert lipcheck.estimate(model, input_shape=(1, 2)).network.status == status


def test_a_table_may_be_added_anywhere_in_a_chain():
    """For net(x + pos), the neurons are on in the whole range."""
    layers = nn.Sequential(linear_of([[1.0]], [0]), nn.ReLU(), linear_of([[3.0]], [0])).state_dict()
    torch.save({"pos": torch.full((1, 1), 90.0), **layers}, "m.pt")
    options = {"arch": "chain:relu", "table": "pos", "input_range": (-2, -1)}
    report = lipcheck.check("m.pt", max_bound=1, output_range={"0": (-1, 1)}, **options)
    assert report.network.upper >= 3 and [each.verdict for each in report.checks] == ["unproved"] * 2


def test_a_plain_chain_has_no_values():
    torch.save({"0.weight": torch.ones(3, 2), "2.weight": torch.ones(1, 3)}, "m.pt")
    options = {"arch": "chain", "until": "0", "input_range": (0, 0.1), "output_range": {"0": (-1, 1)}}
    assert [each.verdict for each in lipcheck.check("m.pt", **options).checks] == ["unproved"]


def test_a_config_keeps_its_shared_requirements_and_its_count_of_outputs(capsys):
    torch.save(nn.Sequential(linear_of([[1.0]], [9])), "m.pt")
    entry = "models:\n- model: m.pt\n  output_range: {'*': [-99, 99]}\n"
    Path("two.yaml").write_text("input_range: [-1, 1]\noutput_range: {'0': [-3, 3]}\n" + entry)
    assert run(["check", "--config", "two.yaml"]) == 1
    assert run(["init", "m.pt", "--gains", "--input-range", "-1,1"]) == run(["check"]) == 0
    torch.save(nn.Sequential(linear_of([[1.0], [0.0]], [9, 1e6])), "m.pt")
    assert run(["check"]) == 2 and "--output-names" in capsys.readouterr().err
