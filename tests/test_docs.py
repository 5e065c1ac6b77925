"""The manual's examples run, and its names and links are real."""

import contextlib
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dpshift
import tiny_models
from dpshift import limits
from dpshift.cli import main
from dpshift.studies import config
from dpshift.studies.registry import STUDIES
from dpshift.studies.shift.methods import METHODS

ROOT = Path(__file__).parents[1]
PATHS = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
PAGES = {name: path.read_text(encoding="utf-8") for name, path in PATHS.items()}


def blocks(language, name):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name], re.DOTALL)


def commands(name):
    """The words after `dpshift` in each of a page's shell lines."""
    lines = "".join(blocks("sh", name)).replace("\\\n", "").splitlines()
    found = (re.search(r"(?:^|[ /])dpshift (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


def run_commands(name):
    for words in commands(name):
        words, target = (words[:-2], words[-1]) if ">" in words else (words, "printed.txt")
        with open(target, "w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
            assert main.run(words) == 0, words


@pytest.fixture
def visits(tmp_path, monkeypatch):
    """The quick start's table, with more patients, in the working folder."""
    monkeypatch.chdir(tmp_path)
    rng, rows = np.random.default_rng(0), 3000
    ages = rng.integers(20, 90, rows)
    made = [
        f"P{100 + row // 2},{age},surgery,{'short of breath,yes' if age > 55 else ',no'}\n"
        for row, age in enumerate(ages)
    ]
    Path("visits.csv").write_text("".join([*blocks("csv", "quickstart.md"), *made]))
    return pd.read_csv("visits.csv")


@pytest.mark.parametrize("name", [name for name in PAGES if blocks("python", name)])
def test_a_page_s_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name == "pretrained.md":  # a folder of that name stands in for the download
        tiny_models.write("bert", Path("intfloat/e5-small-v2"))
        Path("reviews.csv").write_text("text,label\n" + "a good film,good\nbad meal,bad\n" * 256)
    namespace = {"__name__": "__main__"}
    for example in blocks("python", name):
        exec(compile(example, name, "exec"), namespace)
    assert "dpshift" in namespace


def test_the_quick_starts_commands_run(visits):
    run_commands("quickstart.md")
    assert "its effective robustness is" in Path("runs/label/report.html").read_text("utf-8")
    risks = pd.read_csv("risks.csv")
    assert risks.patient.equals(visits.patient)
    assert ((risks.probability_yes > 0.5) == (visits.readmitted == "yes")).mean() > 0.9


def test_the_release_s_commands_run(visits):
    run_commands("release.md")
    assert (pd.read_csv("predictions.csv").prediction == visits.readmitted).mean() > 0.9


@pytest.mark.parametrize("name", [name for name in PAGES if commands(name)])
def test_a_page_s_commands_have_real_flags(name, capsys):
    for command, *words in commands(name):
        assert main.run([command, "--help"]) == 0
        known = re.findall(r"^  (--[\w.]+)", capsys.readouterr().out, re.MULTILINE)
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= set(known)
        assert all((ROOT / word).is_file() for word in words if word.startswith("configs/"))


@pytest.mark.parametrize("name", PAGES)
def test_a_page_s_links_lead_somewhere(name):
    for link in re.findall(r"\]\(([^):]+)\)", re.sub(r"(?s)```.*?```", "", PAGES[name])):
        file, _, anchor = link.partition("#")
        path = PATHS[name].parent / (file or name)
        assert path.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    assert not [name for name in PAGES if f"/{name})" not in PAGES["README.md"]]


def test_the_reference_names_all_that_is_public():
    names = [*dpshift.__all__, *(f"dpshift {command}" for command in main.COMMANDS)]
    assert not [name for name in names if not re.search(f"`{name}[`(]", PAGES["reference.md"])]


def test_every_limit_is_stated():
    for limit in vars(limits).values():
        if isinstance(limit, limits.Limit):
            assert f"`{limit.variable}` | {limit.default:,} |" in PAGES["limits.md"]


def documented_settings(manual):
    """The dotted names in backticks. In "`a.b`, `c`", the second stands for `a.c`."""
    found = set()
    for listed in re.findall(r"`[\w.]+`(?:(?:,| and) `[\w.]+`)*", manual):
        section = ""
        for name in re.findall(r"`([\w.]+)`", listed):
            if "." in name:
                section, _, name = name.rpartition(".")
            found.add(f"{section}.{name}".lstrip("."))
    return found


def undocumented_settings(names, manual):
    found = documented_settings(manual)

    def is_documented(name):
        section, _, last = name.rpartition(".")
        # One sentence says that the other methods repeat the settings of these two.
        is_inherited = section in METHODS and section not in ("erm", "sl") and section in found
        if is_inherited and {f"erm.{last}", f"sl.{last}"} & found:
            return True
        # `margin.planted.tried` is described as holding the same names as the base point.
        return name in found or (section in found and name.replace(".tried.", ".base.") in found)

    return [name for name in names if not is_documented(name)]


@pytest.mark.parametrize("study", STUDIES)
def test_every_setting_is_documented(study):
    names = config.flatten(dpshift.default_config(study))
    assert "data.seed" in names
    missing = undocumented_settings(names, "".join(PAGES.values()))
    assert not missing


def test_a_setting_is_not_documented_by_a_namesake():
    manual = "`train.epochs`, `patience`; `sl.batch_size`; `data.image_size`; `clip_only`; `seed`"
    present = ["train.epochs", "train.patience", "clip_only.batch_size"]
    absent = ["erm.epochs", "erm.batch_size", "features.size", "data.seed", "clip_only.epochs"]
    assert undocumented_settings(present + absent, manual) == absent


def test_the_architecture_names_files_that_exist():
    named = set(re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", PAGES["architecture.md"]))
    examples = {
        "data/benchmarks/rings.py",
        "studies/shift/dimming.py",
        "studies/shift/smoothing.py",
    }
    named.remove("dpshift/")
    assert len(named) > 20
    assert {path for path in named if not (ROOT / "dpshift" / path).exists()} == examples
