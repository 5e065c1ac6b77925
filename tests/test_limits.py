"""Each limit, lowered until a small input passes it, refuses that input and names itself."""

import gzip
import struct
import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dpshift
from dpshift import DpshiftError, limits
from dpshift.cli import main

ROWS = 120
TABLE = pd.DataFrame(
    {
        "label": np.arange(ROWS) % 2,
        "dose": np.arange(ROWS) * 7 % 31,
        "site": np.repeat(list("abcd"), ROWS // 4),
    }
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    TABLE.to_csv(folder / "t.csv", index=False)
    TABLE.to_parquet(folder / "t.parquet")
    (folder / "t.csv.gz").write_bytes(gzip.compress((folder / "t.csv").read_bytes()))
    (folder / "unended.csv").write_text("label,dose," * 100)
    np.savez(folder / "a.npz", x=np.ones((ROWS, 9)), y=TABLE.label)
    for number in range(20):
        (place := folder / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (12, 12), number).save(place / f"{number}.png")
    return folder


@pytest.mark.parametrize(
    ("limit", "most", "name", "options"),
    [
        (limits.FILE_BYTES, 500, "t.csv", {}),
        (limits.FILE_BYTES, 800, "t.csv.gz", {}),
        (limits.FILE_BYTES, 500, "t.parquet", {}),
        (limits.ROWS, 100, "t.csv", {}),
        (limits.ROWS, 100, "t.parquet", {}),
        (limits.ROWS, 100, "a.npz", {}),
        (limits.COLUMNS, 2, "t.csv", {}),
        (limits.COLUMNS, 2, "t.parquet", {}),
        (limits.CELLS, 300, "t.csv", {}),
        (limits.CELLS, 300, "t.parquet", {}),
        (limits.INPUTS, 3, "t.csv", {}),
        (limits.ROW_VALUES, 8, "a.npz", {}),
        (limits.IMAGE_PIXELS, 100, "images", {}),
        (limits.IMAGE_SIDE, 7, "images", {"image_size": 8}),
        (limits.GROUPS, 3, "t.csv", {"groups": "site", "min_group_rows": 0}),
        (limits.DOMAINS, 2, "t.csv", {"domain": "site", "train_domains": "a"}),
    ],
)
def test_a_dataset_is_refused_over_a_limit_alone(files, monkeypatch, limit, most, name, options):
    options = options | ({"label": "label"} if name.startswith("t.") else {})
    with monkeypatch.context() as patch:
        patch.setenv(limit.variable, str(most))
        with pytest.raises(DpshiftError, match=f"over the limit of {most}; .*{limit.variable}"):
            dpshift.load_dataset(files / name, **options)
    assert len(dpshift.load_dataset(files / name, **options).train)


def test_a_line_without_end_is_refused(files, monkeypatch):
    monkeypatch.setenv(limits.LINE_BYTES.variable, "1e3")
    with pytest.raises(DpshiftError, match="a line of at least 1,100 bytes"):
        dpshift.load_dataset(files / "unended.csv", label="label")


def test_a_huge_file_is_refused_unread(tmp_path, capsys):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(limits.FILE_BYTES.default + 1)  # sparse
    flags = ["--label=a", "--classes=0,1", "--epsilon=1", f"--out={tmp_path / 'm.json'}"]
    assert main.run(["fit", file.name, *flags]) == 2
    assert "4,000,000,001 bytes" in capsys.readouterr().err


def test_an_image_is_refused_by_its_header(tmp_path):
    for number in range(20):
        (place := tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.new("L", (1, 1)).save(path := place / f"{number}.png")
        png = bytearray(path.read_bytes())
        png[16:24] = struct.pack(">II", 10**5, 10**5)
        png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
        path.write_bytes(png)
    with pytest.raises(DpshiftError, match="10,000,000,000 pixels"):
        dpshift.load_dataset(tmp_path)


def test_a_limit_must_be_a_number(files, monkeypatch):
    monkeypatch.setenv(limits.ROWS.variable, "many")
    with pytest.raises(DpshiftError, match=limits.ROWS.variable):
        dpshift.load_dataset(files / "t.csv", label="label")
