"""No setting of a study is ignored in silence."""

import re
import warnings

import optax
import pytest

import dpshift
from dpshift import DpshiftError, default_config, run_study
from dpshift.cli import main, report
from dpshift.studies import config, plan
from dpshift.studies.base import CustomParts

DIGITS = dpshift.load_dataset("digits")
GROUPED = DIGITS.changed(
    lambda split: dpshift.Split(split.x, split.y, split.y % 2), group_names=("even", "odd")
)


def settings(line):
    study, *pairs = line.split()
    return {"study": study} | dict(pair.split("=") for pair in pairs)


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("label methods=erm sl.epsilons=1", {}),
        ("label methods=sl erm.epochs=3", {}),
        ("label dp_is_sgd.learning_rate=0.1", {}),
        ("label adaptive_margin.epsilons=1,8", {}),  # though that is its default
        ("label methods=clip_only sl.noise_multipliers=2", {}),
        ("label methods=noise_only sl.learning_rate=2", {}),
        ("label methods=augmented augmented.clip_norm=2 sl.clip_norm=3", {}),
        ("label last_layer.penalty=3", {}),
        ("label methods=sl train.checkpoints=5", {}),
        ("label methods=erm erm.epochs=2 train.epochs=5", {}),
        ("label methods=erm tuning=private", {}),
        (
            "label methods=sl tuning=private sl.batch_size=1213 train.patience=3",
            {},
        ),
        ("label methods=adaptive_margin train.precision=bfloat16", {}),
        ("label features.size=64", {}),
        ("label train.momentum=0.5", {"optimizer": optax.adam}),
        (
            "label model=cifar_cnn",
            {"model": dpshift.models.LogisticRegression},
        ),
        ("label data.label=y", {"dataset": DIGITS}),
        ("subpopulation shift.severities=5", {"dataset": GROUPED}),
        ("subpopulation shift.strength=0.5", {"dataset": GROUPED}),
        ("margin margin.outliers.pairs=1-2", {}),
        ("margin margin.experiment=outliers margin.epsilons=1", {}),
        ("margin margin.experiment=planted data.seed=1", {}),
        (
            "margin margin.experiment=planted margin.planted.sweeps=margin "
            "margin.planted.tried.epsilon=1",
            {},
        ),
        (
            "margin margin.experiment=comparison margin.comparison.tasks=digits "
            "margin.comparison.methods=default margin.max_steps=5",
            {},
        ),
    ],
)
def test_the_last_setting_is_named(line, parts):
    *_, name = given = settings(line)
    own = {part: value for part, value in parts.items() if part != "dataset"}
    with pytest.warns(UserWarning, match=f"^not used, since .*: .*{re.escape(name)}"):
        plan.prepare(given, None, parts.get("dataset"), CustomParts(**own))


def test_a_part_or_a_peer_that_nothing_would_run_is_named():
    with pytest.warns(UserWarning, match="not used, .* the optimizer given from Python"):
        plan.prepare(settings("label methods=adaptive_margin") | {"optimizer": optax.adam}, None)
    line = "margin margin.experiment=comparison margin.comparison.methods=svm,diffprivlib"
    with pytest.raises(DpshiftError, match="diffprivlib cannot run"):
        run_study(settings(line))


def test_inherited_settings_and_untouched_defaults_pass():
    whole = default_config("label")
    whole.methods = "erm"
    inherited = "label methods=noise_only erm.learning_rate=1 sl.clip_norm=2 sl.noise_multipliers=3"
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert plan.prepare(whole, None).runs
        point = plan.prepare(settings(inherited), None).runs[0].source.point
    assert (
        point.learning_rate,
        point.nominal_plan.clip_norm,
        point.nominal_plan.noise_multiplier,
    ) == (1, 2, 3)
    whole.sl.clip_norm = 2
    with pytest.warns(UserWarning, match=r"sl is not in methods: sl\.clip_norm$"):
        plan.prepare(whole, None)


def test_a_file_s_settings_and_a_begun_study_s_are_pointed_out(
    tmp_path, capsys, trainings, monkeypatch
):
    monkeypatch.setattr(report, "publish", lambda _: None)
    (preset := tmp_path / "preset.json").write_text('{"sl": {"clip_norm": 2}}')
    given = settings("label methods=erm seeds=0 train.epochs=1 train.checkpoints=0 shift.draws=1")
    flags = [f"--config.{name}={value}" for name, value in config.flatten(given).items()]
    assert main.run(["label", f"--config={preset}", f"--out={tmp_path / 'out'}", *flags]) == 0
    assert "not used, since sl is not in methods: sl.clip_norm" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="not used"):
        assert run_study(given | {"sl.clip_norm": 2}, tmp_path / "out").is_complete
    assert len(trainings) == 1


def test_a_margin_study_s_report_takes_no_verdict_s_options(tmp_path):
    line = "margin margin.experiment=comparison margin.comparison.tasks=digits"
    run_study(settings(f"{line} margin.comparison.methods=majority"), tmp_path)
    with pytest.raises(DpshiftError, match="no verdict"):
        dpshift.write_report(tmp_path, selection="oracle")
