import re
import runpy
from pathlib import Path

import pytest

from dpshift import DpshiftError, default_config
from dpshift.models import MODELS
from dpshift.studies import config
from dpshift.studies.shift import grid

PRESETS = sorted((Path(__file__).parents[2] / "configs").glob("*.py"))


def test_the_dataset_chooses_the_model_and_settings_win():
    resolved = config.resolve({"study": "label", "data.name": "cifar10", "sl": {"clip_norm": 2}})
    assert (resolved.model, resolved.sl.clip_norm, resolved.sl.batch_size) == ("cifar_cnn", 2, 1024)


@pytest.mark.parametrize("typed", ["0.5,2", "(0.5, 2)", "[0.5,2.0]", "0.5, 2,", [0.5, 2]])
def test_lists_read_alike_however_they_are_typed(typed):
    resolved = config.resolve({"study": "label", "sl.noise_multipliers": typed})
    assert resolved.sl.noise_multipliers == (0.5, 2.0)


def test_a_default_config_can_be_edited_and_is_not_shared():
    edited = default_config("covariate")
    edited.seeds, edited.shift.corruptions, edited.train.nesterov = 3, "('contrast',)", "false"
    resolved = config.resolve(edited)
    assert (resolved.seeds, resolved.shift.corruptions) == ((3,), ("contrast",))
    assert resolved.train.nesterov is False
    assert default_config("covariate").train.nesterov is True


@pytest.mark.parametrize("path", PRESETS, ids=lambda path: path.stem)
def test_presets_resolve_and_state_their_command(path):
    preset = runpy.run_path(str(path))
    (study,) = re.findall(rf"dpshift (\w+) --config configs/{path.name}", preset["__doc__"])
    resolved = config.resolve({"study": study} | preset["get_config"]().to_dict())
    if study == "margin":
        assert path.stem == f"margin_{resolved.margin.experiment}"
    else:
        assert resolved.model in MODELS


@pytest.mark.parametrize(
    ("name", "model", "private_points"),
    [
        ("cifar10_c", "cifar_cnn", 630),
        ("imbalanced_cifar", "cifar_cnn", 630),
        ("waterbirds", "logistic", 80),
        ("coos7", "resnet18", 80),
        ("povertymap", "resnet18", 80),
        ("mimic3", "logistic", 80),
    ],
)
def test_the_appendix_s_presets_have_its_model_and_grid(name, model, private_points):
    preset = runpy.run_path(str(PRESETS[0].with_stem(name)))["get_config"]().to_dict()
    resolved = config.resolve({"study": "label"} | preset)
    assert (resolved.model, len(resolved.seeds), resolved.train.epochs) == (model, 3, 100)
    assert len(grid.points(resolved, "sl", 50_000, ())) == private_points


def test_de_et_al_s_preset_has_their_steps_and_noise():
    preset = runpy.run_path(str(PRESETS[0].with_stem("cifar10_de")))["get_config"]().to_dict()
    (point,) = grid.points(config.resolve({"study": "covariate"} | preset), "augmented", 50_000, ())
    assert (point.nominal_plan.steps, point.nominal_plan.batch_size) == (875, 4096)
    assert 9 < point.nominal_plan.noise_multiplier < 10  # theirs is 10, by a looser accountant


def test_features_bring_a_linear_model_whatever_the_dataset():
    settings = {"study": "label", "data.name": "cifar10", "features.model": "some/resnet"}
    assert config.resolve(settings).model == "logistic"


@pytest.mark.parametrize(
    ("typed", "items"),
    [("[0-10),[10-20)", ("[0-10)", "[10-20)")), ('"a, b",c', ("a, b", "c")), ("", ()), (7, ("7",))],
)
def test_lists_of_text_keep_their_brackets_and_quoted_commas(typed, items):
    resolved = config.resolve({"study": "label", "data.name": "adult", "data.test_domains": typed})
    assert resolved.data.test_domains == items


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"train.epoch": 1}, "did you mean train.epochs"),
        ({"train.epochs": "many"}, "train.epochs must be a number"),
        ({"sl.batch_size": "1.5"}, "whole number"),
        ({"seeds": "1,1"}, "repeats"),
        ({"methods": ""}, "empty"),
        ({"train.nesterov": "maybe"}, "true or false"),
        ({"delta": "nan"}, "delta"),
    ],
)
def test_bad_settings_are_named(setting, message):
    with pytest.raises(DpshiftError, match=message):
        config.resolve({"study": "label"} | setting)
