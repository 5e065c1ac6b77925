"""How many examples a chunk holds, and how many runs a stack. Neither changes a guarantee."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special, stats

from dpshift import hardware
from dpshift.privacy.clipping import backward, batchnorm, patches, summation
from dpshift.privacy.clipping import graph as graphs
from dpshift.training.objective import Objective

_CONVOLUTION = "conv_general_dilated"
_MIB = 2**20
# On a CPU, larger buffers leave the cache and are mapped afresh from the system on every call.
_CPU_BYTES = 16 * _MIB
# An accelerator is full well before its memory is.
_ACCELERATOR_BYTES = 16 * 1024 * _MIB
# Launching a chunk takes as long as working through this many bytes.
_CPU_CALL_BYTES, _ACCELERATOR_CALL_BYTES = _MIB // 4, 256 * _MIB
_PARAMETER_COPIES = 8  # the state, its best epoch and average, the sums and the noise
_MAX_WIDTH = 128
_NEARLY = 1.02  # a larger chunk must save more than this to be worth its memory


class Footprint(NamedTuple):
    """A rough cost in bytes: of one example's activations and gradients, and of the parameters.

    `has_convolution` leaves out those that clipping runs as matrix products.
    """

    example: int
    params: int
    has_convolution: bool


def footprint(objective: Objective, params: Any, example: Any) -> Footprint:
    """Estimates the cost from a trace of the loss. `params` and `example` may be mere shapes."""
    leaves, structure = jax.tree.flatten((params, example))
    return _footprint(objective, structure, tuple((x.shape, x.dtype) for x in leaves))


@functools.lru_cache(maxsize=32)
def _footprint(objective: Objective, structure: Any, types: tuple[Any, ...]) -> Footprint:
    params, example = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*t) for t in types])

    def loss(trainable: Any, params: Any, *arguments: Any) -> Any:
        return objective.loss(objective.frozen.merged(trainable, params), *arguments)

    trainable, key = objective.frozen.trainable(params), jax.eval_shape(jax.random.key, 0)
    batchnorm.refuse_updates(objective.loss, params, example, key)  # this is the loss's first trace
    closed = jax.make_jaxpr(loss)(trainable, params, example, key)
    sizes = [math.prod(p.shape) for p in jax.tree.leaves(trainable)]
    graph = graphs.Graph(closed, len(sizes), len(jax.tree.leaves((example, key))))
    # What is made from the parameters alone, such as a cast, is made once for all examples.
    values = sum(
        getattr(graph.types[value], "size", 0) * _steps(around)
        for step, around in graphs.all_steps(graph.steps)
        for value in graph.varying.intersection(step.outputs)
    )
    uses = backward.find_uses(graph) if objective.method == "auto" else []
    values += sum(
        use.layer.held(use.op, use.place) * _steps(use.loops)
        if use.layer
        else use.probe(graph).size
        for use in uses
    )
    if objective.method == "vmap":
        values += sum(sizes)
    products = sum(
        patches.is_product(use.op, backward=use.op.inputs[0] in graph.learned)
        for use in uses
        if use.layer and use.op.name == _CONVOLUTION
    )
    names = [eqn.primitive.name for eqn in graphs.all_equations(closed.jaxpr)]
    weights = sum(math.prod(p.shape) for p in jax.tree.leaves(params))  # frozen ones are read too
    return Footprint(4 * max(values, 1), 4 * weights, names.count(_CONVOLUTION) > products)


def _steps(loops: Sequence[graphs.Loop]) -> int:
    return math.prod(loop.length for loop in loops)


def _room(cost: Footprint) -> float:
    """The bytes that the chunks of one call may fill."""
    if hardware.is_cpu():
        # Each chunk reads every weight, so large models need chunks that outgrow the cache.
        # Matrix products gain more from a longer chunk than XLA's convolutions do.
        return _CPU_BYTES + (1 if cost.has_convolution else 2) * cost.params
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _ACCELERATOR_BYTES)
    # Rounded, so that devices of one kind agree.
    return min(_ACCELERATOR_BYTES, 2 ** math.floor(math.log2(memory / 3)))


def chunk_size(
    cost: Footprint,
    batch_size: float,
    num_examples: int,
    *,
    units: float = 0,
    width: int = 1,
    devices: int = 1,
) -> int:
    """The chunk size that fits the device, and costs least in calls and padding over Poisson draws.

    `batch_size` counts rows. `units` counts the persons or rows of a clipped batch, whose cells add
    padding; it is 0 for ordinary SGD.
    """
    fits = _room(cost) / (width * cost.example)
    if units and hardware.is_cpu():  # which gains nothing from several blocks side by side
        fits = min(fits, summation.BLOCK_ROWS)
    sizes = np.unique([m * 2**e for m in range(1, 33) for e in range(2, 14)] + [2])
    sizes = sizes[sizes <= fits] if fits >= 2 else np.ones(1, int)
    # A stack takes as many rounds as its largest draw needs.
    quantiles = ((np.arange(64) + 0.5) / 64) ** (1 / width)
    draws = stats.binom.ppf(quantiles, num_examples, batch_size / num_examples)
    places = np.array([_padded(draws, num_examples, batch_size, units, size) for size in sizes])
    rounds = np.ceil(places.T / (sizes * devices)).mean(axis=0)
    call = _CPU_CALL_BYTES if hardware.is_cpu() else _ACCELERATOR_CALL_BYTES
    costs = rounds * (call + width * (cost.params + sizes * cost.example))
    return min(int(sizes[costs <= _NEARLY * costs.min()][0]), num_examples)


def _padded(draws: np.ndarray, rows: int, batch_size: float, units: float, size: int) -> np.ndarray:
    """About how many places each of these draws takes, in chunks of that size."""
    block = summation.block_rows(size)
    if (cells := summation.cell_count(units, block)) <= 1:
        return draws
    spread = math.sqrt(batch_size * (1 - batch_size / rows) / cells)
    in_a_cell = batch_size / cells + spread * special.ndtri((np.arange(16) + 0.5) / 16)
    blocks = np.ceil(in_a_cell / block)
    luck = (draws - batch_size) / max(spread * math.sqrt(cells), 1)
    return block * np.round(cells * blocks.mean() + math.sqrt(cells) * blocks.std() * luck)


def needs_python_loop(cost: Footprint, batch_size: float) -> bool:
    """Whether Python should launch each chunk, where otherwise many steps are one program.

    XLA's CPU convolutions are much slower inside a compiled loop, and a loop's chunks cannot run
    side by side.
    """
    return hardware.is_cpu() and (cost.has_convolution or batch_size * cost.example > _CPU_BYTES)


def stack_width(cost: Footprint, batch_size: float, runs: int, *, devices: int = 1) -> int:
    """How many runs train at once: as many as fit, evened out over the stacks that they need."""
    if needs_python_loop(cost, batch_size):
        return 1  # one such run fills a CPU, and its convolutions are slower when stacked
    likely_draw = (batch_size + 2 * math.sqrt(batch_size)) / devices
    one_run = likely_draw * cost.example + _PARAMETER_COPIES * cost.params
    most = int(np.clip(_room(cost) // one_run, 1, _MAX_WIDTH))
    return math.ceil(runs / math.ceil(runs / most))


def steps_per_call(cost: Footprint, batch_size: float, width: int) -> int:
    """How many steps one call takes: enough to hide its launch, and few enough to interrupt."""
    step = width * (batch_size * cost.example + _PARAMETER_COPIES * cost.params)
    return int(np.clip(64 * _room(cost) // step, 1, 1024))
