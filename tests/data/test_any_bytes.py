"""What is written is read back, and any other bytes give a result or a `DpshiftError`."""

import csv
import gzip
import io
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from pyarrow import parquet

from dpshift import DpshiftError, load_dataset
from dpshift.data.benchmarks.mnist import read_idx
from dpshift.data.readers import images
from dpshift.data.readers.arrays import NpzFile, open_npy
from dpshift.data.readers.delimited import Dialect, read_table
from dpshift.data.readers.records import ExportedCsv
from dpshift.data.readers.tables import JoinedTables

ROWS = 20
TABLE = {
    "label": ["no", "yes"] * (ROWS // 2),
    "dose": [i * 7 % 11 / 4 for i in range(ROWS)],
    "day": [f"2024-01-{i + 1:02}" for i in range(ROWS)],
    "note": ['a "b", c', "one\ntwo", "café", ""] * (ROWS // 4),
}
X, Y = np.arange(3.0 * ROWS).reshape(ROWS, 3), np.arange(ROWS) % 2
CELL = st.text(
    st.sampled_from('a ,;\t|"\n') | st.characters(codec="utf-8", exclude_characters="\r")
)


@pytest.fixture(scope="module")
def put(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")

    def put(name, content):
        (folder / name).unlink(missing_ok=True)  # it may still be mapped
        (folder / name).write_bytes(content)
        return folder / name

    return put


def saved(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def as_csv(rows, delimiter=",", end="\r\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue()


def as_parquet(columns, **options):
    return saved(lambda file: parquet.write_table(pa.table(columns), file, **options))


def as_npz(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.npy", content)
    return file.getvalue()


def as_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def as_image(pixels, kind):
    return saved(Image.fromarray(pixels).save, kind, lossless=True)


def pixels_of(content):
    layout = images.common_layout([("a", content)], 0)
    return next(images.decoded([("a", content)], lambda image: images.fitted(layout, image)))[0]


@given(
    # A mark at the start of a line is a byte-order mark.
    st.lists(CELL.filter(lambda cell: "\n\ufeff" not in cell), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([bytes, gzip.compress]),
)
def test_delimited_text_is_read_back(put, notes, delimiter, end, encoding, pack):
    rows = [(str(number), note) for number, note in enumerate(notes)]
    path = put("t.csv", pack(as_csv([("id", "note"), *rows], delimiter, end).encode(encoding)))
    table = read_table(path, ["id", "note"], Dialect(quoting="standard"))
    assert list(zip(table.columns["id"], table.columns["note"], strict=True)) == rows
    assert list(ExportedCsv(path, "id", "note")) == rows


@given(data=st.data(), form=st.sampled_from(["plain", "utf-16", "gzip"]))
def test_damaged_delimited_text(put, damaged, read_or_refused, data, form):
    text = as_csv([TABLE, *zip(*TABLE.values(), strict=True)])
    content = text.encode("utf-16" if form == "utf-16" else "utf-8")
    path = put(
        "t.csv", data.draw(damaged(gzip.compress(content, mtime=0) if form == "gzip" else content))
    )
    with read_or_refused():
        assert np.isfinite(load_dataset(path, label="label").train.x).all()
    with read_or_refused():
        assert all(len(row) == 2 for row in ExportedCsv(path, "label", "note"))


@given(st.lists(st.tuples(st.none() | CELL, st.none() | st.floats()), min_size=1, max_size=6))
def test_parquet_is_read_back(put, rows):
    notes, doses = zip(*rows, strict=True)
    columns = {"a.note": pa.array(notes, pa.string()), "dose": pa.array(doses, pa.float64())}
    frame = JoinedTables.read(
        [put("t.parquet", as_parquet(columns, row_group_size=4))], [], Dialect()
    )
    assert frame.cells("a.note").tolist() == [note or "" for note in notes]
    written = np.array(doses, float)
    expected = np.where(np.isinf(written), np.nan, written)
    np.testing.assert_array_equal(frame.numbers(["dose"])["dose"], expected)


@given(data=st.data(), compression=st.sampled_from(["none", "snappy"]))
def test_damaged_parquet(put, damaged, read_or_refused, data, compression):
    content = as_parquet(TABLE, compression=compression, store_schema=False)
    path = put("t.parquet", data.draw(damaged(content)))
    with read_or_refused():
        assert np.isfinite(load_dataset(path, label="label").train.x).all()


@given(
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(max_dims=4, max_side=3)),
    st.sampled_from("CF"),
    st.sampled_from([np.savez, np.savez_compressed]),
)
def test_arrays_are_read_back(put, x, order, save):
    x = np.asarray(x, order=order)
    archive = NpzFile(put("a.npz", saved(save, x=x)))
    mapped = open_npy(put("a.npy", saved(np.save, x)))
    for found in (archive.read("x"), np.concatenate([*archive.blocks("x")], dtype=x.dtype), mapped):
        assert (found.shape, found.dtype, found.tobytes()) == (x.shape, x.dtype, x.tobytes())


@given(data=st.data(), part=st.sampled_from(["x", "y", "zip"]))
def test_damaged_arrays(put, damaged, read_or_refused, data, part):
    members = {"x": saved(np.save, np.uint8(X)), "y": saved(np.save, np.uint8(Y))}
    if part == "zip":
        content = data.draw(damaged(saved(np.savez_compressed, x=X, y=Y)))
    else:
        members[part] = data.draw(damaged(members[part]))
        content = as_npz(**members)
        with read_or_refused():
            np.array(open_npy(put("a.npy", members[part])))
    with read_or_refused():
        assert np.isfinite(load_dataset(put("a.npz", content)).train.x).all()


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@given(
    st.sampled_from(["x", "y", "groups", "unit"]),
    arrays.arrays(
        arrays.nested_dtypes(max_leaves=2)
        | arrays.byte_string_dtypes()
        | arrays.unicode_string_dtypes(),
        st.sampled_from([(ROWS,), (ROWS,), (ROWS, 1), (ROWS, 2, 2), (), (0, 3)]),
    ),
    st.sampled_from(["classification", "regression"]),
)
def test_arrays_of_any_type(put, read_or_refused, name, array, task):
    path = put("a.npz", saved(np.savez, **{"x": X, "y": Y, name: array}))
    with read_or_refused():
        train = load_dataset(path, task=task).train
        assert np.isfinite(train.x).all()
        assert np.isfinite(train.y).all()


def test_labels_in_bytes_and_targets_whose_squares_overflow(put):
    def load(y, **options):
        return load_dataset(put("a.npz", saved(np.savez, x=X, y=y)), **options)

    assert load(np.array(["bénin".encode(), b"\xff"])[Y]).class_names == ("\\xff", "bénin")
    assert load(np.float16(1000 * Y), task="regression").train.y.std() == pytest.approx(1)
    with pytest.raises(DpshiftError, match=r"1e\+300 is too large to standardise"):
        load(1e300 * Y, task="regression")


@given(data=st.data(), x=arrays.arrays(np.uint8, arrays.array_shapes(min_side=0, max_side=3)))
def test_idx_is_read_back_or_refused(put, damaged, read_or_refused, data, x):
    content = data.draw(st.sampled_from([bytes, gzip.compress]))(as_idx(x))
    np.testing.assert_array_equal(read_idx(put("idx", content), x.ndim), x, strict=True)
    with read_or_refused():
        assert read_idx(put("idx", data.draw(damaged(content))), x.ndim).ndim == x.ndim


@given(
    arrays.arrays(np.uint8, st.tuples(st.integers(1, 5), st.integers(1, 5), st.just(3))),
    st.sampled_from(["PNG", "BMP", "TIFF", "WEBP", "PPM"]),
)
def test_images_are_read_back(pixels, kind):
    np.testing.assert_array_equal(pixels_of(as_image(pixels, kind)), pixels, strict=True)


@given(data=st.data(), kind=st.sampled_from(["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]))
def test_damaged_images(damaged, read_or_refused, data, kind):
    content = data.draw(damaged(as_image(np.uint8(X).reshape(4, 5, 3), kind)))
    with pytest.MonkeyPatch.context() as patch, read_or_refused():
        patch.setenv("DPSHIFT_MAX_IMAGE_PIXELS", "1e6")  # a damaged header may claim any size
        pixels = pixels_of(content)
        assert (pixels.dtype, pixels.ndim) == (np.uint8, 3)
