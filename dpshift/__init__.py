"""Fast DP-SGD, distribution-shift studies and a private linear classifier, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from dpshift.checks import DpshiftError as DpshiftError
from dpshift.version import __version__ as __version__

if TYPE_CHECKING:
    from dpshift import models as models
    from dpshift.audit import run_audit as run_audit
    from dpshift.data import load_dataset as load_dataset
    from dpshift.data.dataset import Dataset as Dataset
    from dpshift.data.dataset import ShiftedSet as ShiftedSet
    from dpshift.data.dataset import Split as Split
    from dpshift.margin.estimator import AdaptiveMarginClassifier as AdaptiveMarginClassifier
    from dpshift.margin.projection import jl_project as jl_project
    from dpshift.margin.regressor import AdditiveRegressor as AdditiveRegressor
    from dpshift.margin.search import margin_grid as margin_grid
    from dpshift.margin.search import margin_search as margin_search
    from dpshift.models.features import pretrained_features as pretrained_features
    from dpshift.models.pretrained import load_pretrained as load_pretrained
    from dpshift.privacy.accounting import calibrate_noise as calibrate_noise
    from dpshift.privacy.accounting import epsilon as epsilon
    from dpshift.privacy.accounting import total_variation as total_variation
    from dpshift.privacy.accounting import tv_stability as tv_stability
    from dpshift.privacy.clipping import clipped_grad_sum as clipped_grad_sum
    from dpshift.privacy.clipping import clipping_routes as clipping_routes
    from dpshift.privacy.keys import secret_key as secret_key
    from dpshift.privacy.noise import add_noise as add_noise
    from dpshift.privacy.plan import Plan as Plan
    from dpshift.release.finetuning import finetune as finetune
    from dpshift.release.loading import load_model as load_model
    from dpshift.release.table_fit import fit_table as fit_table
    from dpshift.release.training import release_model as release_model
    from dpshift.report.explanation import explain as explain
    from dpshift.report.page import write_report as write_report
    from dpshift.shifts.corruptions import corrupt as corrupt
    from dpshift.studies.base import Scenario as Scenario
    from dpshift.studies.config import default_config as default_config
    from dpshift.studies.imported import import_scores as import_scores
    from dpshift.studies.merge import load_results as load_results
    from dpshift.studies.run import run_study as run_study
    from dpshift.studies.verdict.table import verdicts as verdicts
    from dpshift.training.corrections import label_shift_correction as label_shift_correction
    from dpshift.training.corrections import retrain_last_layer as retrain_last_layer
    from dpshift.training.private_step import PrivateStep as PrivateStep
    from dpshift.training.problem import StackedRun as StackedRun
    from dpshift.training.train import train as train
    from dpshift.training.train import train_stacked as train_stacked

# JAX, Flax and SciPy take seconds to import, so each name loads its module on first use.
_MODULES = {
    "AdaptiveMarginClassifier": "margin.estimator",
    "AdditiveRegressor": "margin.regressor",
    "Dataset": "data.dataset",
    "Plan": "privacy.plan",
    "PrivateStep": "training.private_step",
    "Scenario": "studies.base",
    "ShiftedSet": "data.dataset",
    "Split": "data.dataset",
    "StackedRun": "training.problem",
    "add_noise": "privacy.noise",
    "calibrate_noise": "privacy.accounting",
    "clipped_grad_sum": "privacy.clipping",
    "clipping_routes": "privacy.clipping",
    "corrupt": "shifts.corruptions",
    "default_config": "studies.config",
    "epsilon": "privacy.accounting",
    "explain": "report.explanation",
    "finetune": "release.finetuning",
    "fit_table": "release.table_fit",
    "import_scores": "studies.imported",
    "jl_project": "margin.projection",
    "label_shift_correction": "training.corrections",
    "load_dataset": "data",
    "load_model": "release.loading",
    "load_pretrained": "models.pretrained",
    "load_results": "studies.merge",
    "margin_grid": "margin.search",
    "margin_search": "margin.search",
    "pretrained_features": "models.features",
    "release_model": "release.training",
    "retrain_last_layer": "training.corrections",
    "run_audit": "audit",
    "run_study": "studies.run",
    "secret_key": "privacy.keys",
    "total_variation": "privacy.accounting",
    "train": "training.train",
    "train_stacked": "training.train",
    "tv_stability": "privacy.accounting",
    "verdicts": "studies.verdict.table",
    "write_report": "report.page",
}
__all__ = ["DpshiftError", "models", *_MODULES]


def __getattr__(name: str) -> Any:
    if name == "models":
        return importlib.import_module("dpshift.models")
    if name not in _MODULES:
        raise AttributeError(f"module 'dpshift' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dpshift.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
