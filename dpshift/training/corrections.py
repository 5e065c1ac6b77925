"""Remedies for shift that come after training, and learn from held-out rows without noise."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data import indexed, lazy
from dpshift.privacy.clipping import leaf_paths
from dpshift.training.network import Network
from dpshift.training.objective import check_labels
from dpshift.training.trained import Trained, batched_outputs

_ROUNDS, _TOLERANCE = 500, 1e-6  # of expectation-maximisation
_DRAWS = 10  # balanced samples over which a last layer is averaged


def label_shift_correction(logits: Any, labels: Any) -> Callable[[Any], np.ndarray]:
    """Adapts a classifier to new class shares, which it estimates from unlabelled rows.

    The logits are first calibrated by a temperature and a bias for each class. The shares then come
    from expectation-maximisation (Saerens et al., 2002).

    Guarantee: the training rows are not read, so their epsilon stands. None covers the rows here.

    Args:
      logits: (rows, classes), of rows that are like the training rows but held out from them.
      labels: those rows' class numbers.

    Returns:
      A function from the logits of a whole unlabelled set to log-probabilities under the class
      shares that it estimates for that set.

    >>> import dpshift, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> def logits_of(labels):
    ...     return np.eye(2)[labels] + rng.normal(size=(len(labels), 2))
    >>> even, skewed = np.arange(1000) % 2, (np.arange(1000) < 50).astype(int)
    >>> correct = dpshift.label_shift_correction(logits_of(even), even)
    >>> new = logits_of(skewed)
    >>> [round(float((x.argmax(axis=1) == skewed).mean()), 1) for x in (new, correct(new))]
    [0.8, 0.9]
    """
    logits, labels = _checked(logits), np.asarray(labels)
    if len(labels) != len(logits):
        raise DpshiftError(f"there are {len(logits)} rows of logits and {len(labels)} labels")
    check_labels(labels, logits.shape[1])
    scale, bias = _calibration(logits, labels)
    source = special.softmax(scale * logits + bias, axis=1).mean(axis=0)

    def corrected(new_logits: Any) -> np.ndarray:
        calibrated = scale * _checked(new_logits, len(source)) + bias
        ratios = _share_ratios(special.softmax(calibrated, axis=1), source)
        return special.log_softmax(calibrated + np.log(ratios), axis=1)

    return corrected


def _checked(logits: Any, classes: int | None = None) -> np.ndarray:
    logits = np.asarray(logits, float)
    if (
        logits.ndim != 2
        or not len(logits)
        or logits.shape[1] != (classes or max(logits.shape[1], 2))
    ):
        raise DpshiftError(
            f"logits must be shaped (rows, {classes or 'classes'}), not {logits.shape}"
        )
    if not np.isfinite(logits).all():
        raise DpshiftError("the logits hold NaN or inf; the model may have diverged")
    return logits


def _calibration(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """A temperature, and a bias for each class: the shares are only as good as these."""
    spread = logits.std(axis=1).mean() or 1.0
    scaled, hits = logits / spread, np.eye(logits.shape[1])[labels]

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        log_p = special.log_softmax(point[0] * scaled + point[1:], axis=1)
        residuals = np.exp(log_p) - hits
        gradient = np.append((residuals * scaled).sum(), residuals.sum(axis=0))
        # A weak prior keeps it finite on few rows, or where a class is absent.
        return -(hits * log_p).sum() + point @ point / 200, gradient + point / 100

    start = np.append(1.0, np.zeros(logits.shape[1]))
    bounds = [(0, None), *[(None, None)] * logits.shape[1]]
    best = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds).x
    return best[0] / spread, best[1:]


def _share_ratios(probabilities: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Each class's share over its source share. One row of prior keeps every ratio above 0."""
    ratios = np.ones_like(source)
    for _ in range(_ROUNDS):
        counts = ratios * (probabilities.T @ (1 / (probabilities @ ratios)))
        before, ratios = ratios, (counts / source + 1) / (len(probabilities) + 1)
        if np.abs(ratios - before).max() < _TOLERANCE:
            break
    return ratios


def retrain_last_layer(
    key: jax.Array,
    trained: Trained,
    data: tuple[Any, Any],
    groups: Any,
    *,
    penalty: float = 1.0,
    kernel: str = "",
) -> Callable[[Any], np.ndarray]:
    """Fits a new last layer to equal numbers of each group's rows, averaged over ten such draws.

    This is deep feature reweighting (Kirichenko et al., 2023), which helps the worst group.

    Guarantee: it adds no noise, so none covers `data`. The training rows' epsilon stands as long as
    `data` is held out from them.

    Args:
      key: draws the balanced samples.
      trained: a classifier from `train` that ends in a dense layer.
      data: `(inputs, labels)`.
      groups: each row's group number.
      penalty: the L2 penalty, on standardised features.
      kernel: the last layer's path, such as "Dense_1/kernel", if its shape does not single it out.

    Returns:
      A function from inputs to logits.

    >>> import dpshift, jax, numpy as np, optax
    >>> x = np.random.default_rng(0).normal(size=(400, 2)).astype("float32")
    >>> y = (x[:, 0] > 0).astype(int)
    >>> plan = dpshift.Plan(
    ...     num_examples=400, batch_size=400, steps=20, noise_multiplier=8.0, clip_norm=1.0
    ... )
    >>> model, key = dpshift.models.LogisticRegression(2), dpshift.secret_key()
    >>> trained = dpshift.train(key, model, (x, y), plan=plan, optimizer=optax.sgd(2.0))
    >>> held = np.random.default_rng(1).normal(size=(100, 2)).astype("float32")
    >>> labels = (held[:, 0] > 0).astype(int)
    >>> logits_of = dpshift.retrain_last_layer(jax.random.key(0), trained, (held, labels), labels)
    >>> bool((logits_of(x).argmax(axis=1) == y).mean() > 0.9)
    True
    """
    x, y, groups = indexed.as_tree("inputs", data[0]), np.asarray(data[1]), np.asarray(groups)
    if not lazy.count(x) == len(y) == groups.size > 0:
        raise DpshiftError("inputs, labels and groups must each have one entry for every row")
    classes = trained.outputs(lazy.blank(x)).shape[-1]
    check_labels(y, classes)
    body = _Body(trained.network, find_kernel(trained.variables["params"], classes, kernel))
    features = batched_outputs(Network(body), trained.variables, x)
    if not np.isfinite(features).all():
        raise DpshiftError("the features hold NaN or inf; the model may have diverged")
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    head = _balanced_head(
        rng, features, y, groups, classes, checks.number("penalty", penalty, above=0)
    )
    return functools.partial(batched_outputs, Network(_Headed(body)), (trained.variables, head))


def find_kernel(params: Any, classes: int, path: str = "") -> int:
    """The place of the last layer's kernel among the leaves, found by its shape or its `path`."""
    paths, leaves = leaf_paths(params), jax.tree.leaves(params)
    fitting = [name for name, p in zip(paths, leaves, strict=True) if p.shape[1:] == (classes,)]
    if not fitting:
        raise DpshiftError(
            f"the model does not end in a dense layer of {classes} outputs to retrain"
        )
    if not path and len(fitting) > 1:
        raise DpshiftError(
            f"any of {', '.join(fitting)} could be the last layer; name it as last_layer's kernel"
        )
    return paths.index(checks.one_of("last layer", path or fitting[0], fitting))


@dataclasses.dataclass(frozen=True)
class _Body:
    """The last layer's inputs, which are the gradient of a log-odds by one column of its kernel."""

    network: Network
    kernel: int

    def __call__(self, variables: Any, x: jax.Array, key: jax.Array | None) -> jax.Array:
        leaves, structure = jax.tree.flatten(variables["params"])

        def log_odds(column: jax.Array, row: jax.Array) -> jax.Array:
            changed = list(leaves)
            changed[self.kernel] = leaves[self.kernel].at[:, 0].set(column)
            params = jax.tree.unflatten(structure, changed)
            logits = self.network.of_one(variables | {"params": params}, row)
            return logits[0] - logits[1]

        features = jax.vmap(jax.grad(log_odds), (None, 0))(leaves[self.kernel][:, 0], x)
        return features.astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class _Headed:
    body: _Body

    def __call__(self, parts: Any, x: jax.Array, key: jax.Array | None) -> jax.Array:
        variables, (weights, bias) = parts
        return self.body(variables, x, None) @ weights + bias


def _ridge_logistic(penalty: float) -> LogisticRegression:
    fit = LogisticRegression(solver="lbfgs", max_iter=1000)
    # scikit-learn 1.10 replaces C by its inverse, alpha.
    strength = {"alpha": penalty} if "alpha" in fit.get_params() else {"C": 1 / penalty}
    return fit.set_params(**strength)


def _balanced_head(
    rng: np.random.Generator,
    features: np.ndarray,
    y: np.ndarray,
    groups: np.ndarray,
    classes: int,
    penalty: float,
) -> tuple[np.ndarray, np.ndarray]:
    mean, spread = features.mean(axis=0), features.std(axis=0)
    # A feature that is nearly constant here may not be so on other rows.
    spread = np.maximum(spread, spread.mean() / 10 or 1)
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    weights, bias = np.zeros((features.shape[1], classes)), np.zeros(classes)
    for _ in range(_DRAWS):
        rows = np.concatenate(
            [rng.choice(m, min(map(len, members)), replace=False) for m in members]
        )
        # One row of mean features for each class, so that every draw has them all.
        inputs = np.concatenate([(features[rows] - mean) / spread, np.zeros((classes, len(mean)))])
        fit = _ridge_logistic(penalty)
        fit.fit(inputs, np.append(y[rows], range(classes)))
        weights[:, -len(fit.coef_) :] += fit.coef_.T / spread[:, None] / _DRAWS
        bias[-len(fit.coef_) :] += fit.intercept_ / _DRAWS
    return weights.astype(np.float32), (bias - mean @ weights).astype(np.float32)
