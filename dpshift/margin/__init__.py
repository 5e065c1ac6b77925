"""The adaptive-margin classifier: a private linear model with nothing to tune.

It follows Wang, Zhu and Wang, "Adapting to Linear Separable Subsets with Large-Margin in
Differentially Private Learning", which this package calls "the paper".

`estimator` wraps `fit.fit_linear` for scikit-learn. That divides a `budget`, runs one of two
methods, and returns a `model.LinearModel`. The paper's method is `search`, built on `projection`
and `descent`. The `default` method refines it with private preprocessing and a smooth loss.

Raw tables get the `additive` model instead, which `regressor` wraps for a number.
"""
