from pathlib import Path

import pytest

from lipcheck import LipcheckError
from lipcheck.config import plan_jobs
from lipcheck.config.schema import ModelSettings

OPEN = dict.fromkeys(ModelSettings.model_fields.keys() - {"model"})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def plan(text, model=None, config=None, **flags):
    Path("lipcheck.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return plan_jobs(model and Path(model), config and Path(config), OPEN | flags)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("max_bound: 1e3", "max_bound", 1000),
        ("max-bound: 1.5E+2  # why", "max_bound", 150),
        ("max_bound: 010", "max_bound", 10),
        ("max_bound: 1_000", "max_bound", 1000),
        ("max_bound: '2'", "max_bound", 2),
        ("max_layer: 2", "max_layer", {"*": 2}),
        ("max_layer: {0: 1, 1.10: 2, a-b: 3, a_b: 4}", "max_layer", {"0": 1, "1.10": 2, "a-b": 3, "a_b": 4}),
        ("until: no", "until", "no"),
        ("tight: yes", "tight", True),
        ("tight: False", "tight", False),
        ("norm: .inf", "norm", "inf"),
        ("norm: L1", "norm", "1"),
        ("input_shape: 1,3,8", "input_shape", ["1,3,8"]),
        ("input_shape: [1, 3, 8]", "input_shape", ["1,3,8"]),
        ("input_shape: [[1, 3], 1x4]", "input_shape", ["1,3", "1x4"]),
        ("input_shape: {a-b: [1, 3], c: 1x4}", "input_shape", ["a-b=1,3", "c=1x4"]),
        ("input_range: [-1, 1e0]", "input_range", (-1, 1)),
        ("input_range: -1,1", "input_range", "-1,1"),
        ("input_range: {lo: [0, 1], hi: 2}", "input_range", ([0, 1], 2)),
        ("max_layer:\n\xa0\xa0a\xa0b:\xa02", "max_layer", {"a\xa0b": 2}),
        ("layer: fc*", "layer", ["fc*"]),
        ("arch: timm:resnet18.a1_in1k", "arch", "timm:resnet18.a1_in1k"),
    ],
)
def test_values_read_as_meant(line, name, value):
    (job,) = plan(f"model: m.pt\n{line}\n")
    assert job.options == {name: value}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    (job,) = plan("---\r\nmodel: modèles\\m.pt\r\nmax_bound: 1e3\r\n".encode(encoding))
    assert (job.model, job.options) == (Path("modèles/m.pt"), {"max_bound": 1000})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_bund: 1", "2: Unknown key `max_bund`. Did you mean `max_bound`"),
        ("zzz: 1", "2: Unknown key `zzz`. The keys are model, "),
        ("max_bound: 1\nmax-bound: 2", "3: Duplicate key `max_bound`, also on line 2"),
        ("max_layer:\n  a: 1\n  a: 2", "4: Duplicate key `a`"),
        ("max_layer:\n  a: 1\n  b: -2", "4: `max_layer` is '-2'"),
        ("max_layer: -2", "2: `max_layer` is '-2'"),
        ("max_layer: {}", "2: `max_layer`"),
        ("max_layer:\n  *: 2", "3: Not valid YAML.*needs quotes"),
        ("max_layer:\n\ta: 2", "3: Not valid YAML.*tabs"),
        *[
            (f"max_bound: {bad}", f"2: `max_bound` is '{bad}'")
            for bad in ("-1", "nan", ".nan", "inf", "true", "1,5")
        ],
        ("max_bound:", "2: `max_bound` has no value"),
        ("norm: 3", "2: `norm` is '3'"),
        ("input_range: [0, 1, 2]", "2: `input_range` should look like"),
        ("trust: true", "2: `trust` cannot be set in a config"),
        ("output: m.pt", "2: `output` cannot be set in a config"),
        ("witness: m.pt", "2: `witness` cannot be set in a config"),
        ("models: [a.pt]", "2: Use `model` for one model or `models`"),
        ("models:\n- model: a.pt\n  tite: yes", "4: Unknown key `tite`. Did you mean `tight`"),
        ("models:\n- model: a.pt\n  format: json", "4: `format` holds for the whole run"),
        ("arch: code.py:build", "2: arch `code.py:build` runs code.*--trust"),
        ("arch: os:getcwd", "2: arch `os:getcwd` runs code"),
        ("arch: timm:hf-hub:someone/model", "2: arch .* runs code"),
        ("seed: !!python/name:os.getcwd ''", "2: The tag"),
        ("---\nmax_bound: 1", "2: Not valid YAML: expected a single document"),
    ],
)
def test_errors_name_their_line(text, message):
    with pytest.raises(LipcheckError, match=f"^lipcheck.yaml:{message}"):
        plan(f"model: m.pt\n{text}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no model"),
        ("just words", "key: value"),
        ("models:\n- max_bound: 1", "needs a line `model: FILE`"),
        ("baseline: b.json\nmodels: [a.pt, b.pt]", "1: Several models have the baseline"),
        ("model: é".encode("latin-1"), "UTF-8"),
        ("#" * 300_000, "larger than"),
        ("a: " + "[" * 20 + "]" * 20, "nest more than"),
        ("a: " + "{a: " * 600, "nest more than"),
        ("a: &a [*a]", "nest more than"),
        ("a: &a {<<: *a}", "nest more than"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases"),
    ],
    ids=range(11),
)
def test_files_that_are_no_config(text, message):
    with pytest.raises(LipcheckError, match=message):
        plan(text)


def test_paths_are_relative_to_the_nearest_file(folder, monkeypatch):
    plan("model: m.pt\nbaseline: b.json\ndata: d.npz\ninput_range: box.npz\narch: code.py:build", trust=True)
    (folder / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir("a/b")
    (job,) = plan_jobs(None, None, OPEN | {"trust": True})
    paths = [job.model, job.config, *(job.options[name] for name in ("baseline", "data", "input_range"))]
    assert [Path(path).resolve() for path in paths] == [
        folder / name for name in ("m.pt", "lipcheck.yaml", "b.json", "d.npz", "box.npz")
    ]
    assert job.options["arch"] == "../../code.py:build"


def test_a_flag_wins_and_needs_no_trust():
    (job,) = plan(
        "model: m.pt\ntight: yes\nmax_bound: 1\narch: a.py:f", tight=False, max_bound=0.0, arch="b.py:g"
    )
    assert job.options == {"tight": False, "max_bound": 0.0, "arch": "b.py:g"}
    assert job.place_of(("max_bound",)) is None


def test_entries_inherit_override_and_take_back():
    jobs = plan(
        "max_bound: 5\nmodels:\n- a.pt\n- &b {model: b.pt, max-bound: 7, seed: 1}\n"
        "- {<<: *b, model: c.pt, max_bound: null}"
    )
    assert [(str(job.model), job.options) for job in jobs] == [
        ("a.pt", {"max_bound": 5}),
        ("b.pt", {"max_bound": 7, "seed": 1}),
        ("c.pt", {"seed": 1}),
    ]


@pytest.mark.parametrize(
    ("model_line", "config", "taken"),
    [
        ("model: m.pt", None, {"max_bound", "input_range"}),
        ("", None, {"max_bound", "input_range"}),
        ("models: [other.pt, ./m.pt]", None, {"max_bound", "input_range"}),
        ("model: other.pt", None, {"max_bound"}),
        ("model: other.pt", "lipcheck.yaml", {"max_bound", "input_range"}),
    ],
)
def test_a_named_model_beside_a_config(model_line, config, taken):
    (job,) = plan(f"{model_line}\nmax_bound: 5\ninput_range: 0,1", "m.pt", config)
    assert (job.model, job.options.keys()) == (Path("m.pt"), taken)
    assert bool(job.notices) is (config is None)
    assert any("Leaving out input_range" in notice for notice in job.notices) is (len(taken) == 1)
