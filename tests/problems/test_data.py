"""Tables, folders of images and large .npz files as `data`."""

import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import lipcheck
from lipcheck.options.data.preprocessing import preprocessing_for
from lipcheck.options.data.sources import streamed, with_datasets
from tests.models import Lambda, linear_of

ROWS = [[1.5, -2.0], [0.25, 3.0]]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(text, name="t.csv", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return with_datasets({"data": name, **options}, None)["data"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1.5,-2\n.25,3e0", {}),
        ("1.5,-2\n0.25,3\n", {"input_names": "a,b"}),
        ("\ufeffa,b\r\n1.5,-2\r\n\r\n0.25,3\r\n,\r\n", {}),
        ("a,b\r1.5,-2\r0.25,3\r", {}),
        ('"a", "b"\n"1.5", \u22122\n 0.25 ,+3\n', {}),
        ("a;b;\n1,5;-2;\n0,25;3;\n", {}),
        ("sep=;\na;b\n1.5;-2\n0.25;3\n", {}),
        ("1,5\t-2\n0,25\t3\n", {"name": "t.TSV"}),
        (",0,1\n0,1.5,-2\n1,0.25,3\n", {}),
        ("x,y\n1.5,-2\n0.25,3\n", {}),
        ("a,label,b\n1.5,cat,-2\n0.25,dog,3\n", {}),
        ('Note,B,"A"\n"x;\ny",-2,1.5\n,3,0.25\n', {"input_names": ["a", "b"]}),
        ('a,b,note\n1.5,-2,"one, two\nthree, 4, five"\n0.25,3,5" nail\n', {"input_names": "a,b"}),
        ('"a","b","long\ntitle"\n1.5,-2,"say ""x""\n\nend"\n0.25,3,\n', {"input_names": "a,b"}),
        ("a,b\n1.5,-2\n0.25,3\n", {"name": "t.tsv"}),
        ("pool,a,b\nmean,1.5,-2\nmean,0.25,3\n", {"input_names": "a,b"}),
        ("Unnamed: 0,a,b\n0,1.5,-2\n1,0.25,3\n", {}),
        ("# label,a,b\n7,1.5,-2\n8,0.25,3\n", {}),
        ("400,410\n1.5,-2\n0.25,3\n", {"input_names": "400,410"}),
        ("a\tb\n1.500\t-2.000\n0.250\t3.000\n", {}),
        ("0,1,2\n-2,9,1.5\n3,9,0.25\n", {"input_names": "2,0"}),
    ],
)
def test_tables_as_they_are_saved(text, options):
    assert table(text, **options).read("x", 0, 9).tolist() == ROWS


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("a,b\n1,2\n\n3,#N/A\n", {}, r"row 4, column 'b': '#N/A' is not"),
        ("1,oops\n3,4\n", {}, "row 1, column 2: 'oops'"),
        ("a,b\n1,\n", {}, "row 2, column 'b': the cell is empty"),
        ("a,b\n1,nan\n", {}, "'nan' is not a finite number"),
        ("a,b\n1,1e999\n", {}, "not a finite number"),
        ("a,b\n1,1_0\n", {}, "not a finite number"),
        ('a,b\n1,"1,234"\n', {}, "'1,234' is not"),
        ("a,b\n1,5,2,5\n", {}, "row 2: it has 4 cells.*semicolons"),
        ("a,b\n1\n", {}, "row 2: it has 1 cells"),
        ("a;b\n1.234;5,5\n", {}, "decimal mark is unclear"),
        ("a\tb\n1,234\t5\n", {}, "decimal mark is unclear"),
        ("0,1,2\n3,4,5\n", {}, "a header or a sample"),
        ("0,1\n.5,.2\n", {}, "a header or a sample"),
        ("400,410,420\n.5,.2,1\n", {}, "a header or a sample"),
        ("2019,2020\n5,2\n7,1\n", {}, "a header or a sample"),
        ("nan,nan\n1,1\n", {}, "row 1, column 1: 'nan'"),
        ("a,b,c\n1,2,3\n2,3\n", {"input_names": "a,b"}, "row 3: it has 2 cells"),
        ("1,1,\n1,1,100\n", {}, "row 2: it has 3 cells"),
        ("a;b\n1.200;1\n", {}, "'1.200' in row 2.*decimal mark is unclear"),
        ("a\tb\n1.200\t0,5\n", {"input_names": "a"}, "decimal mark is unclear"),
        ('a,b,note\n1,1,"5 inch\n9,9,ok\n', {"input_names": "a,b"}, "row 2: a quote"),
        ('a,b,note\n1,1,"5 inch\n9,9,"6 inch\n2,2,ok\n', {"input_names": "a,b"}, "row 2: a quote"),
        ('a\tnote\n1\t"hi\n9\tok\n2\tbye"\n1\tok\n', {"input_names": "a"}, "row 2: a quote"),
        ('a,"note\n9,5"\n1,ok\n', {"input_names": "a"}, "row 1: a quote"),
        ("run,a\nx,1\ny,2\nTotal,3\n", {"input_names": "a"}, "row 4: 'Total' sums up"),
        ("Report,\n\na,b\n1,2\n", {"input_names": "a,b"}, "row 1 nor in row 3. Keep one row"),
        ("a,b\nm/s,m\n1,2\n", {}, "Keep one row"),
        ("a,b\n", {}, "no inputs below it"),
        ("\n", {}, "is empty"),
        ("a,b\n1,2\n".encode("utf-16"), {}, "UTF-8"),
        ("speed,b\n1,2\n", {"input_names": "sped,b"}, "no column 'sped'.*'speed'"),
        ("a,a,b\n1,2,3\n", {"input_names": "a,b"}, "2 columns called 'a'"),
    ],
)
def test_a_bad_table_is_named_by_its_cause(text, options, said):
    with pytest.raises(lipcheck.UsageError, match=said):
        table(text, **options)


def test_every_command_takes_a_table():
    rows = np.random.default_rng(0).normal(size=(20, 2)).round(3)
    lines = [f"{a};{int(b > a)};{b};note {n}".replace(".", ",") for n, (a, b) in enumerate(rows)]
    Path("t.csv").write_text("\n".join(["a;label;b;note", *lines]))
    model, given = (
        nn.Sequential(linear_of(2 * torch.eye(2)), nn.ReLU(), linear_of(torch.eye(2))),
        {"input_names": "a,b"},
    )
    pair = rows, (rows[:, 1] > rows[:, 0]).astype(int)
    runs = {
        lambda **data: lipcheck.estimate(model, **data).network,
        lambda **data: lipcheck.check(model, max_bound=3, **data).checks,
        lambda **data: lipcheck.certify(model, radius=0.1, **data).radii,
        lambda **data: lipcheck.normalize(model, target=1, **data).drift,
        lambda **data: lipcheck.implicit(model, layer="0", steps=2, **data).drift,
        lambda **data: lipcheck.finetune(model, target=1.9, steps=2, **data).error,
        lambda **data: lipcheck.profile(model, **data).slopes,
    }
    for run in runs:
        assert run(data="t.csv", **given) == run(data=pair, **given)
    assert lipcheck.profile(model, data="t.csv", **given).steepest[0].name.startswith("row ")
    with pytest.raises(lipcheck.SettingError, match="a table or a folder, which --data takes"):
        lipcheck.estimate(model, input_range="t.csv")


def test_a_table_with_more_columns_than_inputs_lists_them():
    Path("t.csv").write_text("time,a,b\n0,1,2\n")
    for command in (lipcheck.estimate, lipcheck.profile):
        with pytest.raises(lipcheck.LipcheckError, match=r"'time', 'a', 'b'.*--input-names"):
            command(nn.Linear(2, 1), data="t.csv")


def test_the_report_names_the_columns():
    Path("t.csv").write_text("id,u,y\n0,1,100\n")
    assert "columns 'id', 'u'." in lipcheck.profile(nn.Linear(2, 1), data="t.csv").assumptions[-1]
    Path("t.csv").write_text("Unnamed: 0,u,y\n0,1,100\n")
    with pytest.raises(lipcheck.ModelError, match=r"cannot be multiplied.*columns 'u'\..*--input-names"):
        lipcheck.profile(nn.Linear(2, 1), data="t.csv")


def save_image(name, pixels, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name, **options)


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def images(preprocess="mean=0 std=1", arch=None):
    return with_datasets({"data": "photos", "preprocess": preprocess}, arch)["data"]


def test_subfolders_are_classes_and_clutter_is_left_out():
    for name, level in {
        "dog/b.PNG": 30,
        "dog/deeper/a.png": 20,
        "cat/z.bmp": 10,
        ".ipynb_checkpoints/c.png": 0,
    }.items():
        save_image(f"photos/{name}", np.full((2, 2), level, np.uint8))
    Path("photos/dog/._b.png").write_text("resource fork"), Path("photos/README.txt").write_text("")
    Path("photos/dog/loop").symlink_to("..")
    data = images("mean=0 std=1/255")
    assert [data.name_of(row) for row in range(len(data))] == ["cat/z.bmp", "dog/b.PNG", "dog/deeper/a.png"]
    assert data.read("x", 0, 3)[:, 0, 0, 0].tolist() == pytest.approx([10, 30, 20])
    options = {"data": "photos", "preprocess": "mean=0 std=1", "radius": 0}
    assert lipcheck.certify(nn.Linear(4, 2), **options).labels == (0, 1, 1)
    with pytest.raises(lipcheck.UsageError, match="2 class folders and the model has 11"):
        lipcheck.certify(nn.Linear(4, 11), **options)
    Path("photos/cat").rename("photos/10"), Path("photos/dog").rename("photos/2")
    assert lipcheck.certify(nn.Linear(4, 11), **options).labels == (10, 2, 2)


@pytest.mark.parametrize("folders", ["a/cat a/dog b/cat b/dog", "train val"])
def test_parts_of_a_data_set_are_no_classes(folders):
    for folder in folders.split():
        save_image(f"photos/{folder}/a.png", noise(2, 2))
    options = {"data": "photos", "preprocess": "mean=0 std=1"}
    with pytest.raises(lipcheck.UsageError, match="not its classes"):
        lipcheck.certify(nn.Linear(4, 2), radius=0, **options)
    assert len(lipcheck.profile(nn.Linear(4, 2), **options).slopes) == len(folders.split())


def test_every_format_of_pillow_is_read_and_no_other():
    suffixes = ["jp2", "jpe", "pbm", "pnm", "tga"]
    for suffix in suffixes:
        save_image(f"photos/a.{suffix}", noise(2, 2, 3))
    Path("photos/labels.h5").write_text(""), Path("photos/paper.pdf").write_text("")
    assert len(images().read("x", 0, 9)) == len(suffixes)


def deep_png():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, b"IDAT" + zlib.compress(bytes(7)), b"IEND")))


@pytest.mark.parametrize("preprocess", ["mean=0 std=1", np.array])
@pytest.mark.parametrize(("name", "content"), [("a.png", deep_png()), ("a.ppm", b"P6 1 1 65535 " + bytes(6))])
def test_deep_colour_is_not_cut_to_8_bits(name, content, preprocess):
    Path("photos").mkdir(), Path("photos", name).write_bytes(content)
    with pytest.raises(lipcheck.UsageError, match="more than 8 bits"):
        images(preprocess).read("x", 0, 1)


def test_a_function_is_known_by_all_that_it_makes():
    save_image("photos/a.png", np.zeros((2, 2), np.uint8)), save_image("photos/b.png", noise(2, 2))
    functions = [
        np.array,
        lambda x: np.array(x) + 1.0,
        lambda x: np.array(x) * 2.0,
        lambda x: np.array(x).T.copy(),
    ]
    digests = [images(each).digest() for each in functions]
    assert len(set(digests)) == len(functions)
    assert images(lambda x: np.array(x) / 1).digest() == digests[0]


def test_steps_and_files_of_every_kind():
    pixels = noise(4, 6, 3)
    turned = Image.Exif()
    turned[0x0112] = 6
    save_image("photos/a.png", pixels), save_image("photos/b.png", np.rot90(pixels), exif=turned)
    save_image("photos/c.png", np.dstack([pixels, noise(4, 6)])), save_image("photos/d.png", pixels[..., 0])
    x = images("channels=BGR, mean=0.1,0.2,0.3, std=0.5; layout=hwc crop=4x2").read("x", 0, 4)
    expected = (pixels[:, 2:4, ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5
    assert np.allclose(x[:3], expected, atol=1e-6)
    assert images(lambda image: np.asarray(image.convert("L"))).sample_shape("x") == (4, 6)
    assert (
        images("mean=0 std=1").digest() == images("std=1 mean=0").digest() != images("mean=0 std=2").digest()
    )


@pytest.mark.parametrize(
    "arch", ["timm:resnet18.a1_in1k", "timm:vit_tiny_patch16_224", "torchvision:resnet50"]
)
def test_an_architecture_s_own_preprocessing(arch):
    import timm
    import torchvision

    save_image("photos/a.png", noise(300, 411, 3))
    library, name = arch.split(":")
    if library == "timm":
        config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
        theirs = timm.data.create_transform(**config)
    else:
        theirs = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    torch.testing.assert_close(images(None, arch).read("x", 0, 1)[0], theirs(Image.open("photos/a.png")))
    declared = preprocessing_for(arch, None, None)
    assert preprocessing_for(str(declared), None, None) == declared


@pytest.mark.parametrize(
    ("preprocess", "spoil", "said"),
    [
        (None, lambda: None, "Say it with --preprocess"),
        ("resize=4", lambda: None, "needs mean and std"),
        ("mean=0 std=0", lambda: None, "cannot take 'std=0'"),
        ("mean=0 std=1 layout=nchw", lambda: None, "chw, hwc"),
        ("timm:resnet18.nothing", lambda: None, "declares nothing"),
        (
            "mean=0 std=1",
            lambda: save_image("photos/b.png", noise(3, 3)),
            r"b.png gives the shape \(1, 3, 3\)",
        ),
        ("mean=0 std=1", lambda: Path("photos/b.jpg").write_text("<html>"), "Cannot read the image.*b.jpg"),
        (
            "mean=0 std=1",
            lambda: save_image("photos/b.png", noise(2, 2).astype(np.uint16)),
            "more than 8 bits",
        ),
        ("mean=0 std=1", lambda: Path("photos/a.png").unlink(), "holds no images"),
    ],
)
def test_images_are_never_guessed_at(preprocess, spoil, said):
    save_image("photos/a.png", noise(2, 2))
    spoil()
    with pytest.raises(lipcheck.UsageError, match=said):
        lipcheck.profile(Lambda(torch.sin), data="photos", preprocess=preprocess)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
def test_an_npz_is_read_by_rows(save, order):
    x = np.arange(60, dtype=">f4").reshape(5, 3, 4).copy(order)
    save("d.npz", x=x, names=np.array(["a"]))
    with streamed("d.npz", []) as data:
        assert [data.read("x", *rows).tolist() for rows in ((3, 9), (1, 2))] == [
            x[3:].tolist(),
            x[1:2].tolist(),
        ]


def test_a_large_npz_is_never_held_whole():
    np.savez("d.npz", x=np.zeros((100, 100_000), np.float32))
    tracemalloc.start()
    with streamed("d.npz", []) as data:
        data.digest()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        ({"x": [[1.0], [np.nan]]}, "sample 1 does not"),
        ({"x": np.zeros((0, 2))}, "at least one"),
        ({"x": [["a"]]}, "must be real numbers"),
        ({"x": np.array([[None]])}, "not an .npz file of numbers"),
        ({"images": [[1.0]]}, "no array 'x'"),
    ],
)
def test_a_bad_npz(arrays, said):
    np.savez("d.npz", **arrays)
    with pytest.raises(lipcheck.UsageError, match=said):
        lipcheck.profile(Lambda(torch.sin), data="d.npz")
