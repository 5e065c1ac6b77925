"""Run by `test_devices.py` in a process of its own, since devices are set before JAX starts.

on_devices.py FOLDER DEVICES [COORDINATOR PROCESS_ID]
"""

import dataclasses
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec

import dpshift

RNG = np.random.default_rng(0)
X, Y = RNG.integers(256, size=(120, 6, 6, 1), dtype=np.uint8), RNG.integers(2, size=120)
PLAN = dpshift.Plan(num_examples=120, batch_size=40, steps=7, noise_multiplier=1.0, clip_norm=0.1)


def loss(w, x):
    return jnp.sin(x.ravel() / 255 @ w["kernel"] + w["bias"]).sum()


def results(folder, devices, seed):
    """`seed` differs between processes, and only the first one's may count."""
    key, sgd = jax.random.key(seed), optax.sgd(0.5, 0.9)
    linear = dpshift.models.LogisticRegression(2)
    cnn = nn.Sequential([nn.Conv(2, (3, 3)), nn.tanh, lambda x: x.mean((1, 2)), nn.Dense(2)])
    np.save(path := folder / f"x{seed}.npy", X)
    streamed = np.load(path, mmap_mode="r")
    options = {"devices": devices, "validation": (X, Y), "patience": 1}
    runs = [
        dpshift.StackedRun(k, dataclasses.replace(PLAN, noise_multiplier=n), {"learning_rate": 0.3})
        for n, k in enumerate(jax.random.split(key, 3))
    ]
    stacked = dpshift.train_stacked(
        runs, linear, (X, Y), optimizer=optax.sgd, stack_size=2, **options
    )
    from_disk = dpshift.train(key, cnn, (streamed, Y), plan=PLAN, optimizer=sgd, **options)
    step = dpshift.PrivateStep(loss, sgd, PLAN, chunk_size=4, devices=devices)
    state = step.init({"kernel": jnp.full((36, 3), seed / 10), "bias": jnp.zeros(3)})
    data = step.place(X)
    for _ in range(3):
        state, info = step(key, state, data)
    found = {
        "stacked": [(trained.variables, trained.history) for trained in stacked],
        "from_disk": (from_disk.variables, from_disk.history),
        "step": jax.tree.map(np.asarray, (state.params, info)),
    }
    return {name: ravel_pytree(tree)[0] for name, tree in found.items()}


def in_the_user_s_own_shard_map(devices, check_vma=False):
    def clipped(w, x):
        return dpshift.clipped_grad_sum(loss, w, x, clip_norm=0.1)[0]

    w = {"kernel": jnp.zeros((36, 3)), "bias": jnp.zeros(3)}
    if devices is None:
        return ravel_pytree(clipped(w, X))[0]
    sharded = jax.shard_map(
        lambda w, x: jax.lax.psum(clipped(w, x), "rows"),
        mesh=jax.sharding.Mesh(devices, ("rows",)),
        in_specs=(PartitionSpec(), PartitionSpec("rows")),
        out_specs=PartitionSpec(),
        check_vma=check_vma,
    )
    return ravel_pytree(jax.jit(sharded)(w, X))[0]


def under_secret_keys(devices):
    """Each process has a key of its own, and fresh bits of its own."""
    sgd, key = optax.sgd(1.0), dpshift.secret_key()
    linear = dpshift.models.LogisticRegression(2)
    trained = dpshift.train(key, linear, (X, Y), plan=PLAN, optimizer=sgd, devices=devices)
    step = dpshift.PrivateStep(loss, sgd, PLAN, devices=devices)
    state = step.init({"kernel": jnp.zeros((36, 3)), "bias": jnp.zeros(3)})
    for _ in range(2):
        state, _ = step(key, state, X)
    return ravel_pytree(jax.tree.map(np.asarray, (trained.variables, state.params)))[0]


def refusal(data, chunk_size):
    step = dpshift.PrivateStep(
        loss, optax.sgd(1.0), PLAN, chunk_size=chunk_size, devices=jax.devices()
    )
    try:
        step(jax.random.key(0), step.init({"kernel": jnp.ones((36, 3)), "bias": jnp.ones(3)}), data)
    except dpshift.DpshiftError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    folder, count, *job = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(count))
    number = int(job[1]) if job else 0
    if job:
        jax.distributed.initialize(
            job[0],
            2,
            number,
            cluster_detection_method="deactivate",
            coordinator_bind_address=job[0],
        )
    found = results(Path(folder), jax.devices(), number)
    if job:
        found["secret"] = under_secret_keys(jax.devices())
        found["refusals"] = [refusal(X + number, 4), refusal(X, 4 + number)]
    else:
        found["own"] = in_the_user_s_own_shard_map(jax.devices())
    np.savez(Path(folder) / f"{number}.npz", **found)
