import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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


def names(extra):
    return {r.name.lower(): r for r in map(Requirement, PROJECT["optional-dependencies"][extra])}


def test_a_plain_install_pulls_in_no_other_framework():
    """Follows the installed packages' own requirements, as pip does."""
    found, waiting = set(), list(map(Requirement, PROJECT["dependencies"]))
    while waiting:
        wanted = waiting.pop()
        for extra in {"", *wanted.extras}:
            if (key := (canonicalize_name(wanted.name), extra)) not in found:
                found.add(key)
                listed = map(Requirement, metadata.requires(wanted.name) or ())
                waiting += [
                    r for r in listed if not r.marker or r.marker.evaluate({"extra": extra})
                ]
    packages = {name for name, _ in found}
    assert {"jaxlib", "ml-dtypes", "orbax-checkpoint"} <= packages
    assert not packages & {
        *("keras", "keras-hub", "tensorflow", "torch", "transformers", "tokenizers"),
        *("huggingface-hub", "equinox", "grain", "datasets", "tensorboard", "tensorboardx"),
    }


def test_the_tests_run_on_the_versions_that_the_pretrained_extra_allows():
    for name in ("keras", "keras-hub", "tokenizers"):
        assert metadata.version(name) in names("pretrained")[name].specifier
