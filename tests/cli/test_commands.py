import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pandas as pd
import pytest

import dpshift
from dpshift.cli import demo, main, progress
from dpshift.studies import run
from dpshift.studies.registry import STUDIES, StudyKind

ROOT = Path(__file__).parents[2]
EPSILON = "epsilon --sampling_rate 0.01 --steps 100"


@pytest.mark.optimised
def test_the_demo_runs_four_studies_offline_into_one_page(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    monkeypatch.chdir(tmp_path)
    # Each corruption is compiled anew, and has tests of its own.
    few = demo._SETTINGS["covariate"] | {"shift.corruptions": "brightness,gaussian_noise"}
    monkeypatch.setitem(demo._SETTINGS, "covariate", few)
    assert main.run(["demo"]) == 0
    folder, printed = tmp_path / "dpshift-demo", capsys.readouterr().out
    assert printed.rstrip().endswith(str(folder / "report.html"))
    page = (folder / "report.html").read_text(encoding="utf-8")
    for title in ("Covariate shift", "Label shift", "Subpopulation shift", "Adaptive margin"):
        assert f"{title} on digits" in printed
        assert f"{title} on digits" in page
    assert "n/a" not in printed
    assert page.count("<img") == len(list((folder / "exports").glob("*.png"))) > 15
    assert page.index("its effective robustness is") < page.index("<img") < page.index("<table>")
    assert page.index("<table>") < page.index("In the source paper") < page.index("its Figure 3")
    assert not re.search(r"\bSL\b", re.sub('src=".*?"', "", page))
    assert all(url.startswith(("data:", "#")) for url in re.findall('(?:src|href)="(.*?)"', page))
    assert all((folder / study / "report.html").is_file() for study in ("label", "margin"))
    own_page = (folder / "label/report.html").read_bytes()
    (folder / "label/report.html").unlink()
    assert main.run(["report", str(folder / "label")]) == 0
    assert (folder / "label/report.html").read_bytes() == own_page


def test_a_script_and_the_command_give_the_same_results(tmp_path, processes):
    preset = tmp_path / "preset.py"
    preset.write_text("def get_config():\n    return {'seeds': 7, 'train': {'epochs': 9}}\n")
    flags = ["--config", str(preset), "--config.train.epochs=1", "--config.methods", "erm"]
    flags += ["--config.shift.severities=5", "--config.train.checkpoints=0"]
    script = ROOT / "experiments/label_shift.py"
    cache = {"JAX_COMPILATION_CACHE_DIR": jax.config.values["jax_compilation_cache_dir"]}
    processes.finish(processes.start(script, *flags, "--out", tmp_path / "a", **cache))
    assert main.run(["label", f"--config={tmp_path}/a/config.json", f"--out={tmp_path}/b"]) == 0
    a, b = (pd.read_csv(tmp_path / name / "results.csv") for name in "ab")
    pd.testing.assert_frame_equal(a, b)
    assert (set(a.seed), a.query("metric == 'steps' and method == 'erm'").value.item()) == ({7}, 10)


def test_epsilon_in_plain_words(capsys):
    assert main.run(f"{EPSILON} --noise_multiplier 1 --delta 1e-5".split()) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for phrase in ("epsilon = 0.718", "one row", "PLD", "0.0507 add/remove", "0.0845 replace-one"):
        assert phrase in printed


def test_a_printed_noise_multiplier_meets_its_target(capsys):
    assert main.run(["epsilon", "--sampling_rate=1", "--steps=1", "--epsilon=1"]) == 0
    sigma = float(capsys.readouterr().out.split()[2])
    assert 3.730632 < sigma < 3.730632 * 1.001  # the exact root, and the promised tolerance


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "unknown command"),
        ("demo --otu x", "otu"),
        ("demo here", "unexpected argument"),
        ("demo --out file/below", "cannot write"),
        ("covariate", "missing --out"),
        ("covariate --out file", "cannot write"),
        ("covariate --out o --dataset imagenet", "choose from digits"),
        ("covariate --out o --dataset cifar10", "set data_dir"),
        ("covariate --out o --dataset mnist --data_dir nowhere", "nowhere has no"),
        ("covariate --out o --data_dir here", "name the dataset"),
        ("covariate --out o --dataset mine.csv", "no file or folder mine.csv"),
        ("covariate --out o --dataset cifar", "did you mean cifar10"),
        ("covariate --out o --dataset file", "data.label"),
        ("covariate --out o --dataset tfds:mnist", "dpshift[tfds-prepare]"),
        ("covariate --out o --dataset tfds:huggingface:mnist", "no TFDS name"),
        ("covariate --out o --config.data.label=y", "does not use data.label"),
        ("covariate --out o --config.shift.kind=given", "no shifted test sets"),
        ("covariate --out o --config.metrics=auc", "does not suit"),
        ("covariate --out o --config.features.model=.", "config.json"),
        ("subpopulation --out o --config.shift.kind=resampled", "data.groups"),
        ("datasets --download imagenet", "unknown dataset"),
        ("datasets --download mimic3", "physionet.org"),
        ("covariate --out o --config nothing.py", "no config file"),
        ("covariate --out o --config file", "get_config()"),
        ("covariate --out o --config.seeds", "needs a value"),
        ("covariate --out o --config.study=label", "dpshift label"),
        ("covariate --out o --config.shift.corruptions=rain", "unknown corruption"),
        ("covariate --out o --config.shift.severities=0", "from 1 to 5"),
        ("covariate --out o --config.model=grey_cnn", "at least 16x16"),
        ("covariate --out o --config.model=vit", "unknown model"),
        ("label --out o --config.sl.batch_size=5000", "1213 training examples"),
        ("label --out o --config.sl.noise_multipliers=1,-1", "sl.noise_multipliers"),
        ("label --out o --config.sl.clip_norm=inf", "sl.clip_norm"),
        ("label --out o --config.erm.learning_rate=0", "erm.learning_rate"),
        ("label --out o --config.train.epochs=0", "train.epochs"),
        ("label --out o --config.train.validation_fraction=0", "train.patience=0"),
        ("label --out o --config.methods=dro", "unknown method"),
        ("label --out o --config.seeds=1e30", "seeds"),
        ("label --out o --config.sl.epsilons=0", "sl.epsilons"),
        ("label --out o --config.sl.noise_multipliers=", "or sl.epsilons"),
        ("label --out o --config.selection=test", "validation, oracle"),
        ("label --out o --config.verdict_metric=f1", "unknown verdict_metric"),
        ("label --out o --config.verdict_metric=auc", "does not suit"),
        ("label --out o --config.verdict_metric=worst_group_accuracy", "needs groups"),
        ("label --out o --config.methods=erm,label_shift", "to corrections"),
        ("label --out o --config.corrections=group_dro", "to methods"),
        (
            "subpopulation --out o --verdict_metric=train_weighted_accuracy",
            "unknown verdict_metric",
        ),
        ("label --out o --config.corrections=em", "label_shift, last_layer"),
        ("label --out o --config.corrections=last_layer --config.last_layer.kernel=x", "Dense_0"),
        ("label --out o --config.methods=group_dro --config.group_dro.step_size=0", "step_size"),
        ("label --out o --config.methods=augmented --config.augmented.averaging=1", "averaging"),
        ("label --out o --config.train.checkpoints=1", "train.checkpoints"),
        ("label --dry_run --config.sl.batch_size=5000", "1213 training examples"),
        ("subpopulation --out o --config.shift.strength=2", "shift.strength"),
        ("margin --out o --config.margin.epsilons=1,0", "epsilon"),
        ("margin --out o --config.margin.classes=3,11", "from 0 to 9"),
        ("margin --out o --config.train.epochs=1", "no setting train.epochs"),
        ("report", "name the folder"),
        ("report a b", "add --out"),
        ("report nowhere", "holds no config.json"),
        (EPSILON, "either --noise_multiplier"),
        (f"{EPSILON} --noise_multiplier one", "noise_multiplier"),
        (f"{EPSILON} --noise_multiplier 1 --sampling_rate 2", "at most 1"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(line, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run, "execute", lambda *_: pytest.fail("training started"))
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    assert main.run(line.split()) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("command", main.COMMANDS)
def test_every_command_has_help(command, capsys):
    assert main.run([command, "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"usage: dpshift {command}")


def test_a_new_kind_of_study_needs_only_its_line_in_the_registry(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(STUDIES, "mine", StudyKind("shift.label", "compare them my way"))
    run_anew = runpy.run_path(main.__file__)["run"]  # the commands are listed on import
    assert run_anew(["--help"]) == 0
    assert "mine           compare them my way" in capsys.readouterr().out
    flags = ["--config.methods=erm", "--config.seeds=0", "--config.train.epochs=1"]
    flags += ["--config.shift.severities=5", "--config.train.checkpoints=0"]
    assert run_anew(["mine", *flags, "--selection=validation", f"--out={tmp_path}"]) == 0
    assert "Mine shift on digits" in capsys.readouterr().out
    monkeypatch.delitem(STUDIES, "mine")
    assert main.run(["report", str(tmp_path)]) == 0


def test_a_log_gets_the_time_remaining(capsys, monkeypatch):
    monkeypatch.setattr(progress, "monotonic", iter([0, 1, 600, 660]).__next__)
    with progress.showing("label") as on_progress:
        on_progress("early", 0)
        on_progress("after the features", 0.25)
        on_progress("ERM", 0.5)
    assert capsys.readouterr().err.splitlines() == [
        "label:  25% 10:00 spent (after the features)",
        "label:  50% 11:00 spent, 02:00 left (ERM)",
    ]


def test_help_is_light_and_every_public_name_exists():
    code = (
        "import sys; from dpshift.cli import main; main.run([]);"
        "[main.run([name, '--help']) for name in ('fit', 'train', 'predict', 'report', 'demo')];"
        "sys.exit('jax' in sys.modules or 'numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
    assert all(hasattr(dpshift, name) for name in dpshift.__all__)
