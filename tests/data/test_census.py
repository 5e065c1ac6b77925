import gzip
import hashlib
import runpy
from pathlib import Path

import numpy as np
import pytest

from dpshift import DpshiftError, load_dataset
from dpshift.data import DATASETS
from dpshift.data.benchmarks import census

STATES = {"ma": "massachusetts", "tx": "texas", "national": "national"}
# Age and income. The first three are outside the task, and only the last is over 50,000.
PEOPLE = [(9, "N"), (16, 70_000.0), (40, 100.0), (17, 101.0), (40, 50_000.0), (40, 50_001.0)]


def write(folder, place="acs"):
    """Six files, each with another number of rows: 10, 11, ... 15 times `PEOPLE`."""
    codes = [name.upper() for name in (*census.OPTIONS["categorical"], "puma", "pwgtp", "wgtp")]
    header = ",".join(["AGEP,SEX,PINCP,PINCP_DECILE,POVPIP", *codes])
    names = [(state, year) for state in STATES for year in (2018, 2019)]
    for times, (state, year) in enumerate(names, start=10):
        rows = [
            f"{age},{1 + row % 2},{income},{income},{income}" + ",1" * len(codes)
            for row, (age, income) in enumerate(PEOPLE * times)
        ]
        path = folder / place.format(STATES[state]) / f"{state}{year}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\r\n".join([header, *rows]))
    return folder


def sizes(data):
    home = len(data.train) + len(data.validation) + len(data.test)
    return home, {test.name: len(test.load()) for test in data.shifted}


@pytest.mark.parametrize(
    "place",
    [
        "acs",
        "{}",
        "SDNist/BenchmarkData/ACSDataExcerpts/{}",
        "diverse_communities_data_excerpts/{}",
    ],
)
def test_adults_with_an_income_are_read_from_each_layout(tmp_path, place):
    data = load_dataset("census", write(tmp_path, place))
    assert sizes(data) == (3 * 21, {"Texas": 3 * 25})
    assert data.shifted[0].load().y.tolist() == [0, 0, 1] * 25
    assert data.group_names == ("sex: female", "sex: male")
    assert data.shifted[0].load().groups.tolist() == [0, 1, 0] * 25


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("census_states", (3 * 21, {"Texas": 3 * 25, "national": 3 * 29})),
        ("census_years", (3 * 36, {"2019": 3 * 39})),
    ],
)
def test_the_presets_divide_by_state_and_by_year(tmp_path, preset, expected):
    path = Path(__file__).parents[2] / "configs" / f"{preset}.py"
    options = runpy.run_path(str(path))["get_config"]().data.to_dict()
    assert sizes(load_dataset(options.pop("name"), write(tmp_path), **options)) == expected


def test_income_is_no_input_whatever_else_is_dropped(tmp_path):
    x = load_dataset("census", write(tmp_path), drop="sex").shifted[0].load().x
    np.testing.assert_array_equal(x[1], x[2])  # they differ in income alone
    assert (x[0] != x[1]).any()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace("50001.0", "lots", 1), "line 7 has 'lots' in column 'pincp'"),
        (lambda text: text.replace("17,2,", "17,3,", 1), "line 5 has '3' in column 'sex'"),
        (lambda text: "\n".join(text.split()[:3]), "has no adult with an income"),
        (lambda _: "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, edit, message):
    path = write(tmp_path) / "acs/tx2019.csv"
    path.write_text(edit(path.read_text()))
    with pytest.raises(DpshiftError, match=f"tx2019.csv.*{message}"):
        load_dataset("census", tmp_path)


def test_the_checksums_are_those_of_the_real_files(shared_data):
    wanted = {name: sha for d in DATASETS["census"].downloads for name, sha in d.checksums.items()}
    found = {
        path.stem: hashlib.sha256(  # NIST ends lines with CR LF
            gzip.decompress(path.read_bytes()).replace(b"\n", b"\r\n")
        ).hexdigest()
        for path in census.find(shared_data)
    }
    assert found == wanted


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_real_files_are_read(shared_data):
    assert sizes(load_dataset("census", shared_data)) == (11_392, {"Texas": 12_678})
