"""One update of DP-SGD: sample, clip, sum, add noise once, divide by the expected batch size."""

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
from dpshift.training import batches, dp_sgd, kernel, optimizers
from dpshift.training import devices as meshes
from dpshift.training.batches import Membership, owners_of
from dpshift.training.objective import Frozen, Objective
from dpshift.training.state import Hyperparameters, StepInfo, TrainState

# By each secret run's nonce. It is not a step's own, since two steps may be given one state.
_STEPS_TAKEN: dict[bytes, int] = {}


@dataclasses.dataclass(frozen=True)
class PrivateStep:
    """DP-SGD with any optax optimiser, as a pure function of a key, a state and the whole dataset.

    The step draws its own Poisson batch, so the sampler cannot disagree with the accountant.
    Call it as it is, or under `jit`; on a CPU the direct call is faster for large models.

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
        if self.chunk_size is not None:
            checks.integer("chunk_size", self.chunk_size, at_least=1)
        meshes.mesh_of(self.devices)

    def init(self, params: Any) -> TrainState:
        """The state of a new run. Under a secret key its noise is that of no other run."""
        frozen = Frozen.resolve(self.frozen, params)
        optimizers.check_updates(self.optimizer, frozen.trainable(params))
        state = dp_sgd.start(frozen, self.optimizer, params)
        state = jax.tree.map(jax.numpy.copy, state) if self.donate else state
        return state._replace(nonce=keys.one_for_each(keys.new_nonce(), params))

    def place(self, data: Any) -> Any:
        """`data` on the step's devices. Otherwise it is copied there on every call."""
        mesh, data = meshes.mesh_of(self.devices), jax.tree.map(batches.placed, data)
        leaves = jax.tree.leaves(data)
        if not all(meshes.is_spread(mesh, x) for x in leaves):
            meshes.check_same(mesh, "their data", *map(batches.sample, leaves))
        return kernel.placed(mesh, data)

    def __call__(
        self, key: jax.Array, state: TrainState, data: Any, *, groups: Any = None, units: Any = None
    ) -> tuple[TrainState, StepInfo]:
        """Takes the next step. One secret key serves a whole run.

        Give each state to one step only: a second would repeat the noise. A direct call refuses
        that under a secret key, and under any key a step beyond the plan. Under `jit`, where
        nothing can be raised, the latter returns the state unchanged.

        A plan with `group_sizes` needs `groups`, each row's number among them. One with a `unit`
        needs `units`, the id of each row's person.
        """
        keys.check_key(key)
        plan = self.plan
        roster = Membership(groups, owners_of(units, plan.num_examples))
        roster.check(plan, clipping.count_rows(data, "data"))
        roster = self._indexed(roster)
        data = roster.with_shares(data)
        data = self.place(data) if self.devices else jax.tree.map(batches.placed, data)
        runner = self._engine(state.params, data)
        if mesh := runner.design.mesh:
            meshes.check_same(mesh, "their plans or chunks", repr(plan), runner.design.layout)
            key, state, roster = meshes.spread(mesh, meshes.agreed(mesh, (key, state, roster)))
        taken, nonce = self._steps_taken(state), state.nonce
        if taken is not None and taken >= plan.steps and not keys.is_tracing():
            raise DpshiftError(f"the plan's {plan.steps} steps are spent; more would cost privacy")
        run = None
        if keys.is_secret(key):
            if taken is not None and not isinstance(nonce, jax.core.Tracer):
                run = _unspent(nonce, taken)
            key = self._key_of_run(key, keys.one_for_each(nonce, state, data, roster))
        dials, bare = self._dials(key, runner), state._replace(nonce=None)
        state, info = runner.step(bare, dials, data, roster, donate=self.donate)
        if taken is not None and not isinstance(state.step, jax.core.Tracer):
            self._memory["counter"] = (state.step, taken + 1)
            if run:
                _STEPS_TAKEN[run] = taken + 1
        return state._replace(nonce=nonce), info

    def _key_of_run(self, key: jax.Array, nonce: jax.Array) -> jax.Array:
        last = self._memory.get("key", (None, None, None))
        if key is last[0] and nonce is last[1]:
            return last[2]
        own = keys.with_nonce(key, nonce)
        if not isinstance(own, jax.core.Tracer):
            self._memory["key"] = (key, nonce, own)
        return own

    def _indexed(self, roster: Membership) -> Membership:
        """Sorts the rows by person once for each set of ids."""
        if not isinstance(roster.owners, np.ndarray) or isinstance(roster.groups, jax.core.Tracer):
            return roster
        last = self._memory.get("roster")
        if last is None or not all(map(np.array_equal, roster[:2], last[:2])):
            groups = None if roster.groups is None else np.array(roster.groups)
            last = self._memory["roster"] = roster._replace(groups=groups).indexed()
        return last

    def _dials(self, key: jax.Array, runner: kernel.Engine) -> Hyperparameters:
        """Kept on the device, since sending them takes as long as a small model's step."""
        frozen = runner.design.objective.frozen
        if self.devices:
            return Hyperparameters.of(key, self.plan, frozen)
        if runner not in self._memory:
            with jax.ensure_compile_time_eval():
                dials = Hyperparameters.of(key, self.plan, frozen)._replace(key=None)  # type: ignore[arg-type]
                self._memory[runner] = jax.tree.map(jax.numpy.asarray, dials)
        return self._memory[runner]._replace(key=key)

    def _steps_taken(self, state: TrainState) -> int | None:
        """Known without waiting for the device, if the state is the last call's."""
        counter, taken = self._memory.get("counter", (None, 0))
        if state.step is counter:
            return taken
        return None if isinstance(state.step, jax.core.Tracer) else int(state.step)

    @functools.cached_property
    def _memory(self) -> dict[Any, Any]:
        return {}

    def _engine(self, params: Any, data: Any) -> kernel.Engine:
        leaves, structure = jax.tree.flatten((params, data))
        kind = (structure, *((x.shape, x.dtype, isinstance(x, LazyRows)) for x in leaves))
        if kind not in self._memory:
            frozen = Frozen.resolve(self.frozen, params)
            self._memory[kind] = kernel.build(
                Objective.of(
                    self.plan, self.loss_fn, frozen, self.has_aux, self.has_key, self.method
                ),
                optimizers.Constant(self.optimizer),
                self.plan,
                params,
                data,
                chunk_size=self.chunk_size and int(self.chunk_size),
                mesh=meshes.mesh_of(self.devices),
            )
        return self._memory[kind]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_memory"}


def _unspent(nonce: jax.Array, taken: int) -> bytes:
    """The name of the state's run, unless a step has been taken from that state already."""
    run = np.asarray(nonce).tobytes()
    if _STEPS_TAKEN.get(run, 0) > taken and not keys.is_tracing():
        raise DpshiftError(
            "a step was already taken from this state, and another would repeat its noise; go on "
            "from the state that the step returned, or start a new run with init"
        )
    return run
