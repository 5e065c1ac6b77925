"""Every study's default settings, which suit the dataset."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from dpshift import checks
from dpshift.data import DATASETS, default_options
from dpshift.data.options import TEXTS, Texts
from dpshift.models import features
from dpshift.studies import corrections, shift_margin
from dpshift.studies.methods import MARGIN, METHODS, Numbers
from dpshift.studies.registry import STUDIES

_COMMON = {
    "seeds": (0, 1, 2),
    "delta": 1e-5,
    "protect": "person",
    "features": {"model": "", "size": features.DEFAULT_SIZE},
}
_TRAINING = {
    "model": "logistic",
    "methods": ("erm", "sl"),
    "corrections": TEXTS,
    "metrics": TEXTS,
    "verdict_metric": "",
    "selection": "validation",
    "tuning": "free",
    "train": {
        "epochs": 30.0,
        "patience": 10,
        "validation_fraction": 0.1,
        "momentum": 0.9,
        "nesterov": True,
        "scored_examples": 10_000,
        "checkpoints": 12,
        "precision": "float32",
    },
    "erm": {"learning_rate": 0.3, "batch_size": 128, "epochs": 0.0},
    "sl": {
        "learning_rate": 0.1,
        "batch_size": 128,
        "clip_norm": 1.0,
        "noise_multipliers": (0.5, 1.5, 4.0),
        "epsilons": Numbers(),
    },
    **{name: method.section for name, method in METHODS.items() if method.parents},
    MARGIN: shift_margin.DEFAULTS,
    **corrections.DEFAULTS,
}
# Where no learning rate is known to work, validation rows choose one.
_SEARCHED = {
    "erm": {"learning_rate": (0.003, 0.03, 0.3)},
    "sl": {"learning_rate": (0.01, 0.1, 1.0)},
}
# Accuracy hides everything on a rare label.
_RANKED = {"metrics": ("auc", "accuracy", "balanced_accuracy", "calibration_error")}


def _cnn(model: str, erm_rate: float, sl_rate: float, sl_batch: int) -> dict[str, Any]:
    """SL follows Tramer and Boneh; the noise levels are the appendix's."""
    return {
        "model": model,
        "erm": {"learning_rate": erm_rate, "batch_size": 128},
        "sl": {
            "learning_rate": sl_rate,
            "batch_size": sl_batch,
            "clip_norm": 0.1,
            "noise_multipliers": (0.1, 0.5, 1.5),
        },
    }


def _appendix(model: str) -> dict[str, Any]:
    """A few points of its grid."""
    grid = {"learning_rate": (0.001, 0.01, 0.1), "batch_size": 64}
    return {"model": model, "erm": grid, "sl": grid | {"noise_multipliers": (0.1, 0.5, 1.5)}}


_TRAINING_BY_DATASET = {
    "digits": {},
    **dict.fromkeys(("cifar10", "cifar10_c"), _cnn("cifar_cnn", 0.01, 1.0, 1024)),
    "fashion_mnist": _cnn("grey_cnn", 0.02, 4.0, 2048),
    "mnist": _cnn("grey_cnn", 0.02, 0.5, 512),
    **dict.fromkeys(("waterbirds", "mimic3"), _appendix("logistic")),
    **dict.fromkeys(("coos7", "povertymap"), _appendix("resnet18")),
}
_TASKS = {
    **{digits: {"augmented": {"mirror": False}} for digits in ("digits", "mnist")},
    **dict.fromkeys(("mimic3", "diabetes130"), _RANKED),
}


def _data_section(dataset: str) -> dict[str, Any]:
    options = dataclasses.asdict(default_options(dataset))
    del options["validation_fraction"], options["fold"]
    folds = DATASETS[dataset].folds if dataset in DATASETS else ()
    section = {"name": dataset, "dir": "", "train_examples": 0, "test_examples": 0, "folds": folds}
    return {k: Texts(v) if isinstance(v, tuple) else v for k, v in (section | options).items()}


def default_config(study: str, dataset: str = "digits", *, on_features: bool = False) -> ConfigDict:
    """Every setting of a study, with a model and learning rates that suit the dataset.

    With `on_features` they suit its pretrained features.
    """
    definition = STUDIES[checks.one_of("study", study, STUDIES)]
    layers: list[Any] = [{"study": study, **_COMMON, "data": _data_section(dataset)}]
    layers.append({definition.section: definition.defaults})
    if definition.section == "shift":
        training = _SEARCHED if on_features else _TRAINING_BY_DATASET.get(dataset, _SEARCHED)
        layers += [_TRAINING, training, _TASKS.get(dataset, {})]
    if (study, dataset) == ("subpopulation", "waterbirds"):
        layers.append({"shift": {"kind": "resampled"}})
    if on_features:
        layers.append({"features": {"model": features.DEFAULT_MODEL}})
    # `resolve` checks types, with clearer messages and without refusing 1 for (1,).
    return ConfigDict(_merged(layers), type_safe=False).lock()


def _merged(layers: list[Any]) -> Any:
    if not isinstance(layers[-1], dict):
        return layers[-1]
    names = dict.fromkeys(name for layer in layers for name in layer)
    return {name: _merged([layer[name] for layer in layers if name in layer]) for name in names}
