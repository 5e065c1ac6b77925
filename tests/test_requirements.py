import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
ALLOWED = {r.name: r.specifier for r in map(Requirement, PROJECT["dependencies"])}


@pytest.mark.parametrize(
    ("name", "broken", "working"),
    [
        ("flax", "0.12.0", "0.12.8"),
        ("h5py", "3.10.0", "3.11.0"),
        ("dp-accounting", "0.7.0", "0.6.0"),
        ("filelock", "3.29.7", "3.30.0"),
        ("tensorflow-datasets", "4.9.9", "4.9.10"),
    ],
)
def test_releases_that_do_not_work_cannot_be_installed(name, broken, working):
    assert list(ALLOWED[name].filter([broken, working])) == [working]
