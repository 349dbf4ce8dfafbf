import pytest
import torch

import lipcheck
from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.matrices import nnet
from tests.matrices.networks import HEADER, layers, nnet_text, points, run, run_nnet

TEXT = nnet_text(*layers())


def written(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "controller").write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT, "utf-8"),
        (TEXT.replace("\n", "\r\n\r\n"), "utf-8-sig"),
        (TEXT.replace(",\n", "\n").replace(",", "\t").rstrip(), "utf-16"),
        (TEXT.replace("A controller", "Contrôleur").replace(",", " ; "), "cp1252"),
        (TEXT.partition("\n")[2].replace(",\n", ",,, // a note\n"), "utf-8"),
    ],
    ids=["plain", "windows", "tabs", "semicolons", "notes"],
)
def test_the_function_has_the_file_s_limits_and_units(tmp_path, text, encoding):
    module = lipcheck.load(written(tmp_path, text, encoding)).to_module()
    torch.testing.assert_close(module(points()), run_nnet(*layers(), points()))


def test_the_constant_is_in_those_units_and_a_clipped_range_has_none(tmp_path):
    path = written(tmp_path, TEXT)
    slopes = torch.vmap(torch.func.jacrev(lambda x: run_nnet(*layers(), x)))(points() / 3)
    assert torch.linalg.matrix_norm(slopes, 2).max() <= lipcheck.estimate(path).network.upper
    assert lipcheck.estimate(path, input_range=(4, 5), units="raw").network.upper < 1e-9


SPEEDS = HEADER | {"lo": [0, 100], "hi": [900, 300], "means": [400, 200, 7], "ranges": [900, 200, 30]}
UNCLIPPED = SPEEDS | {"lo": [0], "hi": [0]}


@pytest.mark.parametrize(
    ("header", "region"),
    [
        (SPEEDS, {"input_range": (0.1, 0.4)}),
        (SPEEDS, {"input_range": ([0, 400], [10, 500])}),
        (SPEEDS, {"around": [0.2, 0.3], "within": 0.1}),
        (UNCLIPPED, {"input_range": (-1, 1)}),
        (UNCLIPPED, {"input_range": ([0, -torch.inf], [0.5, torch.inf])}),
        (HEADER, {"input_range": (0, 0.4)}),
    ],
)
def test_a_region_that_may_be_in_other_units_is_asked_about(tmp_path, header, region):
    path = written(tmp_path, nnet_text(*layers(), header))
    for source in (path, lipcheck.load(path)):
        with pytest.raises(UsageError, match=r"--units normalized.*--units raw"):
            lipcheck.estimate(source, **region)


@pytest.mark.parametrize("header", [SPEEDS, UNCLIPPED])
def test_a_region_that_fits_only_raw_units_needs_no_flag(tmp_path, header):
    path = written(tmp_path, nnet_text(*layers(), header))
    assert lipcheck.estimate(path, around=[0, 300], within=5).network.lower > 0


def test_normalized_units_are_those_of_the_layers_alone(tmp_path):
    model = lipcheck.load(written(tmp_path, TEXT), units="normalised")
    torch.testing.assert_close(model.to_module()(points()), run(*layers(), points()))
    assert lipcheck.estimate(model, input_range=(0, 0.4)).options["units"] == "normalized"


@pytest.mark.parametrize("row", [[0], [0.0, 0.0, 0.0]])
def test_a_header_of_zeros_does_nothing_and_the_report_says_so(tmp_path, row):
    model = lipcheck.load(written(tmp_path, nnet_text(*layers(), dict.fromkeys(HEADER, row))))
    torch.testing.assert_close(model.to_module()(points()), run(*layers(), points()))
    assert sum("all 0" in each for each in model.graph.assumptions) == 2


def test_a_rewrite_keeps_the_header_and_meets_its_target(tmp_path):
    lipcheck.normalize(written(tmp_path, TEXT), target=3, output=(out := tmp_path / "out.nnet"))
    lines = out.read_text().splitlines()
    assert lines[:8] == TEXT.splitlines()[:8]
    assert all(line.endswith(",") for line in lines[1:])
    before, after = run_nnet(*layers(), points()), lipcheck.load(out).to_module()(points())
    torch.testing.assert_close(after / after.norm(), before / before.norm())
    assert 2.9 < lipcheck.estimate(out).network.upper <= 3
    with pytest.raises(UsageError, match=r"torch\.onnx\.export"):
        lipcheck.normalize(out, target=1, output=tmp_path / "out.onnx")


def test_new_values_are_written_exactly(tmp_path):
    weights, biases = layers(seed=1)
    changes = {"W2": torch.tensor(weights[1]), "b2": torch.tensor(biases[1])}
    lipcheck.load(written(tmp_path, TEXT)).write(changes, tmp_path / "new")
    assert all(torch.equal(lipcheck.load(tmp_path / "new").stored(key), changes[key]) for key in changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[: TEXT.rindex("\n", 0, -1)], "ends before a row of b3"),
        (TEXT + "1.0,\n", "more numbers follow"),
        (TEXT.replace(",", ";").replace(".", ","), "line 6.*should be 2 numbers, not 4"),
        (TEXT.replace("2,5,4,3,", "2,4,5,3,"), "line 13.*a row of b1"),
        (TEXT.replace("2,5,4,3,", "2,5,4,"), "3 sizes for 3 layers"),
        (TEXT.replace("2,5,4,3,", "2,5000000000,4,3,"), "a row of W1"),
        (TEXT.replace("0.25,", "0,"), "range of 0"),
        (TEXT.replace("3.0,0.5,", "-3.0,0.5,"), "minimum"),
        (TEXT.replace("3.0,0.5,", "3.0,nan,"), "minimum"),
        (TEXT.replace("7.0,", "seven,"), "line 7.*seven"),
        (TEXT.replace(str(layers()[0][0][0, 0]), "nan"), "W1.*NaN"),
    ],
)
def test_a_damaged_file_gets_its_cause(tmp_path, text, message):
    with pytest.raises(ModelError, match=message):
        lipcheck.load(written(tmp_path, text))


def test_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(nnet, "MOST_BYTES", 100)
    with pytest.raises(ModelError, match="limit"):
        lipcheck.load(written(tmp_path, TEXT))
