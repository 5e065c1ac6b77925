"""The backward pass: to each recognised layer's output, and to every other parameter itself."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpshift.privacy.onepass import graph as graphs
from dpshift.privacy.onepass import norms
from dpshift.privacy.onepass.norms import ExampleGrads
from dpshift.privacy.onepass.routes import Route, find_routes

# (parameter leaves, one example) -> (loss, aux)
LeafLoss = Callable[[list[jax.Array], Any], tuple[jax.Array, Any]]


class Backward(NamedTuple):
    """Each parameter's per-example gradients and route, and each example's loss and aux."""

    grads: list[ExampleGrads]
    losses: jax.Array
    aux: Any
    routes: list[str]


def one_example(batch: Any) -> Any:
    """The shapes and types of a batch's rows, to trace with."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)


def by_vmap(loss: LeafLoss, leaves: list[jax.Array], batch: Any) -> Backward:
    differentiate = jax.vmap(jax.value_and_grad(loss, has_aux=True), (None, 0))
    (losses, aux), grads = differentiate(leaves, batch)
    return Backward([norms.explicit(g) for g in grads], losses, aux, ["vmap"] * len(grads))


def in_one_pass(loss: LeafLoss, leaves: list[jax.Array], batch: Any) -> Backward:
    """The result of `by_vmap`, without differentiating through any recognised layer's weights."""
    closed, outputs = jax.make_jaxpr(loss, return_shape=True)(leaves, one_example(batch))
    graph, output_tree = graphs.build(closed), jax.tree.structure(outputs)
    routes = find_routes(graph, len(leaves))

    # The gradient of a zero added to a layer's output is the gradient of that output.
    def probed_loss(variables: list[jax.Array], example: Any) -> tuple[jax.Array, Any]:
        probes, params = collections.defaultdict(list), []
        for route, leaf, variable in zip(routes, leaves, variables, strict=True):
            params.append(leaf if route else variable)
            if route:
                probes[route.op.outputs[0]].append(
                    graphs.Probe(variable, route.place, route.layer.forward)
                )
        flat, layer_inputs = graphs.evaluate(graph, params + jax.tree.leaves(example), probes)
        value, aux = jax.tree.unflatten(output_tree, flat)
        return value, (aux, layer_inputs)

    variables = [
        _zero_output(route) if route else leaf for route, leaf in zip(routes, leaves, strict=True)
    ]
    differentiate = jax.vmap(jax.value_and_grad(probed_loss, has_aux=True), (None, 0))
    (losses, (aux, layer_inputs)), cotangents = differentiate(variables, batch)

    def collect(route: Route | None, leaf: jax.Array, cotangent: jax.Array) -> ExampleGrads:
        if route is None:
            return norms.explicit(cotangent)
        inputs = layer_inputs[route.op.outputs[0], route.place]
        grads = route.layer.grads(route.op, route.place, inputs, cotangent)
        return grads._replace(
            weighted_sum=lambda weights: route.restore(grads.weighted_sum(weights), leaf.shape)
        )

    names = [route.layer.name if route else "vmap" for route in routes]
    return Backward(list(map(collect, routes, leaves, cotangents)), losses, aux, names)


def _zero_output(route: Route) -> jax.Array:
    output: Any = route.op.eqn.outvars[0].aval
    return jnp.zeros(output.shape, output.dtype)
