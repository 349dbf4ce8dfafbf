"""A small file of arrays is refused before it is unpacked, if it would fill the memory."""

import io
import zipfile

import numpy as np
import pytest
import torch

from lipcheck.errors import UsageError
from lipcheck.npz import Limit
from lipcheck.options import arrays
from lipcheck.options.arrays import as_numbers, read_npy, read_npz
from lipcheck.proof import certificate
from lipcheck.proof.certificate import Certificate


def header(shape, dtype):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": dtype, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def archive(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as file:
        for name, content in members.items():
            file.writestr(f"{name}.npy", content)
    return path


@pytest.mark.parametrize("read", [lambda path: read_npz(path, ["lo", "hi"]), Certificate.load])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2 * 10**7,), "|i1"), ((5000, 5000), "|b1"), ((), "<U90000000"), ((10**9,), "|V0")]
)
def test_headers_alone_decide(tmp_path, read, shape, dtype):
    """The numbers themselves are missing, so a reader that went on would call the file damaged."""
    with pytest.raises(UsageError, match="past the limit"):
        read(archive(tmp_path / "a.npz", dict.fromkeys(["lo", "hi"], header(shape, dtype))))


@pytest.mark.parametrize(
    ("content", "method"),
    [
        (b"no array", zipfile.ZIP_DEFLATED),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{", zipfile.ZIP_DEFLATED),
        (header((1,), "|i1").replace(b"}", b"(") + b"\0", zipfile.ZIP_DEFLATED),
        (header((1,), "|i1") + b"\0", zipfile.ZIP_BZIP2),
    ],
    ids=["text", "long header", "open bracket", "bzip2"],
)
def test_a_member_that_numpy_did_not_write(tmp_path, content, method):
    with pytest.raises(UsageError, match=r"not an \.npz file"):
        read_npz(archive(tmp_path / "a.npz", {"x": content}, method), ["x"])


def test_only_what_is_asked_for_counts(tmp_path):
    members = {"x": header((1,), "|i1") + b"\7", "other": header((10**12,), "|i1")}
    assert read_npz(archive(tmp_path / "a.npz", members), ["x"])["x"].tolist() == [7]


def test_real_data_may_be_larger_than_zeros_may(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "LIMIT", Limit(always=10_000, most=10**6))
    path, real = tmp_path / "a.npz", np.random.default_rng(0).integers(0, 4, 10**5, np.uint8)
    for save, x in [(np.savez_compressed, real), (np.savez, 0 * real)]:
        save(path, x=x)
        np.testing.assert_array_equal(read_npz(path, ["x"])["x"], x)
    for save, x in [(np.savez_compressed, 0 * real), (np.savez, np.tile(real, 2))]:
        save(path, x=x, padding=real)
        with pytest.raises(UsageError, match="past the limit"):
            read_npz(path, ["x"])
    np.save(tmp_path / "a.npy", real[:2000])
    with pytest.raises(UsageError, match="past the limit"):
        read_npy(tmp_path / "a.npy")


def test_a_large_certificate_opens_however_well_it_would_pack(tmp_path, monkeypatch):
    monkeypatch.setattr(certificate, "LIMIT", Limit(always=10_000, most=10**7))
    Certificate({"tree": {"slopes": torch.zeros(10**5).double()}}).save(tmp_path / "c.npz")
    assert len(Certificate.load(tmp_path / "c.npz").answers["tree"]["slopes"]) == 10**5


@pytest.mark.parametrize("given", [np.array([1j]), torch.tensor([1j])])
def test_no_imaginary_part_is_dropped(given):
    with pytest.raises(UsageError, match="complex"):
        as_numbers(given, "x")
