"""The backward pass: to the probes, and from there to each parameter's terms."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core

from dpshift.privacy.onepass import layers, probes, pullbacks, regions
from dpshift.privacy.onepass.factors import EXAMPLE, POSITION
from dpshift.privacy.onepass.graph import Graph
from dpshift.privacy.onepass.terms import Term
from dpshift.privacy.onepass.weights import Weights

# (parameter leaves, one example) -> (loss, aux)
LeafLoss = Callable[[list[jax.Array], Any], tuple[jax.Array, Any]]


class Backward(NamedTuple):
    """The terms in each region of each parameter, and each example's loss and aux."""

    regions: list[list[list[Term]]]
    losses: jax.Array
    aux: Any


def one_example(batch: Any) -> Any:
    """The shapes and types of a batch's rows, to trace with."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)


def by_vmap(loss: LeafLoss, leaves: list[jax.Array], batch: Any) -> Backward:
    differentiate = jax.vmap(jax.value_and_grad(loss, has_aux=True), (None, 0))
    (losses, aux), grads = differentiate(leaves, batch)
    return Backward([[[Term.explicit(g)]] if g.size else [] for g in grads], losses, aux)


def in_one_pass(loss: LeafLoss, leaves: list[jax.Array], batch: Any) -> Backward:
    """The result of `by_vmap`, without differentiating through any layer's weights."""
    closed, outputs = jax.make_jaxpr(loss, return_shape=True)(leaves, one_example(batch))
    graph = Graph(closed, len(leaves), len(jax.tree.leaves(batch)))
    uses = probes.find_uses(graph)

    def probed_loss(zeros: list[jax.Array], example: Any) -> tuple[jax.Array, Any]:
        flat, kept = probes.evaluate(graph, uses, zeros, leaves + jax.tree.leaves(example))
        value, aux = jax.tree.unflatten(jax.tree.structure(outputs), flat)
        return value, (aux, kept)

    differentiate = jax.vmap(jax.value_and_grad(probed_loss, has_aux=True), (None, 0))
    (losses, (aux, kept)), cotangents = differentiate(probes.zeros(graph, uses), batch)
    found = [
        (use.weight, _term(graph, use, kept.get(use.input_name), cotangent))
        for use, cotangent in zip(uses, cotangents, strict=True)
    ]
    params = dict(zip(graph.inputs, leaves, strict=False))
    terms = pullbacks.to_parameters(Weights(graph, params), found)
    return Backward([regions.of(terms.get(value, [])) for value in params], losses, aux)


def _term(graph: Graph, use: probes.Use, inputs: Any, cotangents: jax.Array) -> Term:
    op, stacked_over = use.op, graph.loops[use.weight]
    if use.layer:
        steps = [stacked_over.index(s) if s in stacked_over else POSITION for s in use.loops]
        return use.layer.term(op, use.place, layers.Batch(inputs, cotangents, (EXAMPLE, *steps)))
    if any(True for _ in core.jaxprs_in_params(op.params)):
        return Term.explicit(cotangents, reason=f"it is used inside `{op.name}`")
    # The gradient of a bias, a scale or a table of positions is no larger than an activation.
    is_small = math.prod(op.input_shape(use.place)) <= math.prod(op.output_shape)
    return Term.explicit(cotangents, reason=None if is_small else f"it is read by `{op.name}`")
