"""Last-layer retraining on balanced rows (Kirichenko et al., 2023), for any Flax classifier."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import LogisticRegression

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.privacy.clipping import leaf_paths
from dpshift.training.losses import check_labels
from dpshift.training.network import Network
from dpshift.training.trained import Trained, batched_outputs

_DRAWS = 10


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

    It adds no noise, so no guarantee covers `data`. Hold it out from the training rows.

    Args:
      data: `(inputs, labels)`.
      groups: each row's group number.
      penalty: the L2 penalty, on standardised features.
      kernel: the last layer's path, such as "Dense_1/kernel", if its shape does not single it out.

    Returns:
      A function from inputs to logits.
    """
    x, y, groups = lazy.as_rows(data[0]), np.asarray(data[1]), np.asarray(groups)
    if not len(x) == len(y) == groups.size > 0:
        raise DpshiftError("inputs, labels and groups must each have one entry for every row")
    classes = trained.outputs(x[:1]).shape[-1]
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
    """Its place among the leaves."""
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
            logits = self.network.apply(variables | {"params": params}, row[None])[0]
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
