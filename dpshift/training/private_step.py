"""The step of `dp_sgd` for a user's own training loop, with guards against its misuse."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.lazy import LazyRows
from dpshift.privacy import clipping, keys
from dpshift.privacy.plan import Plan
from dpshift.training import batches, dp_sgd, optimizers
from dpshift.training import devices as meshes
from dpshift.training.batches import Membership, Population, owners_of
from dpshift.training.kernel import Kernel, build, take_step
from dpshift.training.objective import Frozen, Objective
from dpshift.training.state import Hyperparameters, StepInfo, TrainState

# How far each secret run has come, by its nonce. All `PrivateStep`s share it, since two of them may
# be given the same state.
_STEPS_TAKEN: dict[bytes, int] = {}


@dataclasses.dataclass(frozen=True)
class PrivateStep:
    """DP-SGD with any optax optimiser, as a pure function of a key, a state and the whole dataset.

    The step draws its own Poisson batch, so the sampler cannot disagree with the accountant.
    Call it as it is, or under `jit`; on a CPU the direct call is faster for large models.

    Guarantee: under a `secret_key()`, all the states of one run together are differentially
    private at `plan.guarantee()`. The `StepInfo` beside each state is not, but for `noisy_dropped`.

    Attributes:
      loss_fn: `loss_fn(params, example)`, the loss of one example.
      optimizer: it sees only the noisy mean gradient of the parameters that are not frozen.
      plan: the run's sampling, clipping and noise.
      frozen: booleans shaped like the parameters or a prefix of them, or a function from a
        parameter's path ("Dense_0/kernel") to a boolean. Frozen ones get no gradient or noise.
      has_aux: whether the loss returns `(loss, aux)`.
      has_key: whether the loss takes a third argument, a fresh key for each example and step.
      chunk_size: the examples differentiated at once. It bounds memory and changes no guarantee.
      method: as in `clipped_grad_sum`.
      devices: split each batch over these. Over several processes, the first one's key counts.
      donate: whether a step reuses the memory of the state it is given, which is then unusable.

    >>> import dpshift, jax.numpy as jnp, optax
    >>> plan = dpshift.Plan(
    ...     num_examples=200, batch_size=200, steps=20, noise_multiplier=8.0, clip_norm=1.0
    ... )
    >>> step = dpshift.PrivateStep(lambda mean, x: (mean - x) ** 2, optax.sgd(0.2), plan)
    >>> key, state, data = dpshift.secret_key(), step.init(0.0), jnp.linspace(1.5, 2.5, 200)
    >>> for _ in range(plan.steps):
    ...     state, info = step(key, state, data)
    >>> round(float(state.params))
    2
    """

    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformation
    plan: Plan
    _: dataclasses.KW_ONLY
    frozen: Any = dataclasses.field(default=False, hash=False)
    has_aux: bool = False
    has_key: bool = False
    chunk_size: int | None = None
    method: str = "auto"
    devices: Sequence[jax.Device] | None = dataclasses.field(default=None, hash=False)
    donate: bool = False

    def __post_init__(self) -> None:
        checks.one_of("method", self.method, clipping.METHODS)
        optimizers.check_optimizer(self.optimizer)
        self.plan.check_no_counts("PrivateStep")
        if self.chunk_size is not None:
            checks.integer("chunk_size", self.chunk_size, at_least=1)
        meshes.mesh_of(self.devices)

    def init(self, params: Any) -> TrainState:
        """Begins a run. Under a secret key its noise is that of no other run.

        Args:
          params: any pytree that `loss_fn` takes.

        Returns:
          The state before the first step, with `params`, `opt_state` and `step`.
        """
        frozen = Frozen.resolve(self.frozen, params)
        optimizers.check_updates(self.optimizer, frozen.trainable(params))
        state = dp_sgd.init(params, self.optimizer, frozen)
        state = jax.tree.map(jax.numpy.copy, state) if self.donate else state
        return state._replace(nonce=keys.one_for_each(keys.new_nonce(), params))

    def place(self, data: Any) -> Any:
        """Returns `data` on the step's devices. Without this it is copied there on every call."""
        mesh, data = meshes.mesh_of(self.devices), jax.tree.map(batches.placed, data)
        leaves = jax.tree.leaves(data)
        if not all(meshes.is_spread(mesh, x) for x in leaves):
            meshes.check_same(mesh, "their data", *map(batches.sample, leaves))
        return meshes.spread(mesh, data)

    def __call__(
        self, key: jax.Array, state: TrainState, data: Any, *, groups: Any = None, units: Any = None
    ) -> tuple[TrainState, StepInfo]:
        """Takes the next step. One secret key serves a whole run.

        Give each state to one step only: a second would repeat the noise. A direct call refuses
        that under a secret key, and under any key a step beyond the plan. Under `jit`, where
        nothing can be raised, the latter returns the state unchanged.

        Args:
          key: the run's key, the same at every step.
          state: from `init`, or from the step before.
          data: all training rows, as any pytree of arrays with one entry for each row.
          groups: each row's number among the plan's `group_sizes`, if it has them.
          units: the id of each row's person, if the plan has a `unit`.

        Returns:
          The next state, and the step's diagnostics.
        """
        keys.check_key(key)
        plan = self.plan
        if any(hasattr(x, "__len__") and not hasattr(x, "dtype") for x in jax.tree.leaves(data)):
            raise DpshiftError("a step takes arrays; convert data, or give a source to `train`")
        membership = Membership(groups, owners_of(units, plan.num_examples))
        membership.check(plan, clipping.count_rows(data, "data"))
        membership = self._indexed(membership)
        rows = membership.with_shares(data)
        rows = self.place(rows) if self.devices else jax.tree.map(batches.placed, rows)
        kernel, hyper = self._kernel(state.params, rows)
        if mesh := kernel.config.mesh:
            meshes.check_same(mesh, "their plans or chunks", repr(plan), kernel.layout)
            firsts = meshes.agreed(mesh, (key, state, membership))
            key, state, membership = meshes.spread(mesh, firsts)

        taken, nonce, run = self._steps_taken(state), state.nonce, None
        if taken is not None and taken >= plan.steps and not keys.is_tracing():
            raise DpshiftError(f"the plan's {plan.steps} steps are spent; more would cost privacy")
        if keys.is_secret(key):
            if taken is not None and not isinstance(nonce, jax.core.Tracer):
                run = _unspent(nonce, taken)
            key = self._key_of_run(key, keys.one_for_each(nonce, state, rows, membership))

        population = Population(rows, membership)
        state, info = take_step(kernel, key, state._replace(nonce=None), population, hyper)
        if taken is not None and not isinstance(state.step, jax.core.Tracer):
            self._cache["counter"] = (state.step, taken + 1)
            if run:
                _STEPS_TAKEN[run] = taken + 1
        return state._replace(nonce=nonce), info

    @functools.cached_property
    def _cache(self) -> dict[Any, Any]:
        """What the methods below would otherwise work out again at every step."""
        return {}

    def _kernel(self, params: Any, rows: Any) -> tuple[Kernel, Hyperparameters]:
        """The compiled step for these shapes, and the plan's numbers."""
        leaves, structure = jax.tree.flatten((params, rows))
        kind = (structure, *((x.shape, x.dtype, isinstance(x, LazyRows)) for x in leaves))
        if kind not in self._cache:
            plan, frozen = self.plan, Frozen.resolve(self.frozen, params)
            kernel = build(
                Objective.of(plan, self.loss_fn, frozen, self.has_aux, self.has_key, self.method),
                optimizers.Constant(self.optimizer),
                plan,
                params,
                rows,
                chunk_size=self.chunk_size and int(self.chunk_size),
                mesh=meshes.mesh_of(self.devices),
                donate=self.donate,
            )
            with jax.ensure_compile_time_eval():
                hyper = Hyperparameters.of(plan, frozen)
                if not self.devices:  # sending them takes as long as a small model's step
                    hyper = jax.tree.map(jax.numpy.asarray, hyper)
            self._cache[kind] = (kernel, hyper)
        return self._cache[kind]

    def _key_of_run(self, key: jax.Array, nonce: jax.Array) -> jax.Array:
        last = self._cache.get("key", (None, None, None))
        if key is last[0] and nonce is last[1]:
            return last[2]
        own = keys.with_nonce(key, nonce)
        if not isinstance(own, jax.core.Tracer):
            self._cache["key"] = (key, nonce, own)
        return own

    def _indexed(self, membership: Membership) -> Membership:
        """Sorts the rows by person once for each set of ids."""
        groups, owners, _ = membership
        if not isinstance(owners, np.ndarray) or isinstance(groups, jax.core.Tracer):
            return membership
        last = self._cache.get("membership")
        if last is None or not all(map(np.array_equal, (groups, owners), last[:2])):
            copied = Membership(None if groups is None else np.array(groups), owners)
            last = self._cache["membership"] = copied.indexed()
        return last

    def _steps_taken(self, state: TrainState) -> int | None:
        """None under `jit`. It needs no wait for the device if the state is the last call's."""
        counter, taken = self._cache.get("counter", (None, 0))
        if state.step is counter:
            return taken
        return None if isinstance(state.step, jax.core.Tracer) else int(state.step)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cache"}


def _unspent(nonce: jax.Array, taken: int) -> bytes:
    """The name of the state's run, unless a step has been taken from that state already."""
    run = np.asarray(nonce).tobytes()
    if _STEPS_TAKEN.get(run, 0) > taken and not keys.is_tracing():
        raise DpshiftError(
            "a step was already taken from this state, and another would repeat its noise; go on "
            "from the state that the step returned, or start a new run with init"
        )
    return run
