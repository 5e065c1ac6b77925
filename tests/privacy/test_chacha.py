"""The secret key's generator, against RFC 8439."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpshift
from dpshift.privacy import bits, chacha, keys


def words(text):
    return jnp.frombuffer(bytes.fromhex(text), jnp.uint32)


def key_of(data):
    return jax.random.wrap_key_data(data, impl=chacha.KIND)


@pytest.fixture(params=["cpu", "accelerator"])
def either_code(request, monkeypatch):
    monkeypatch.setenv("DPSHIFT_TUNE_FOR", request.param)


def test_the_block_function_gives_the_vector_of_section_2_3_2():
    inputs = words("01000000" + "000000090000004a00000000")
    found = chacha.blocks(words(bytes(range(32)).hex()), inputs[:, None])
    assert np.asarray(found).tobytes().hex() == (
        "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
        "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
    )


@pytest.mark.parametrize(
    ("key", "block", "start"),
    [
        ("00" * 32, 0, "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"),
        ("00" * 32, 1, "9f07e7be5551387a98ba977c732d080dcb0f29a048e3656912c6533e32ee7aed"),
        ("00" * 31 + "01", 1, "3aeb5224ecf849929b9d828db1ced4dd832025e8018b8160b82284f3c949aa5a"),
        ("00ff" + "00" * 30, 2, "72d54dfbf12ec44b362692df94137f328fea8da73990265ec1bbbea1ae9af0ca"),
    ],
)
def test_a_key_s_bits_are_the_vectors_of_appendix_a_1(either_code, key, block, start):
    (found,) = bits.words(key_of(words(key)), 1, 1000)
    assert np.asarray(found[16 * block :][:8]).tobytes().hex() == start


def test_openssl_and_xla_give_one_stream_in_any_part_and_under_vmap(either_code):
    data = jnp.arange(24, dtype=jnp.uint32).reshape(3, 8)
    inputs = jnp.zeros((4, 2500), jnp.uint32).at[0].set(jnp.arange(2500, dtype=jnp.uint32))
    expected = jax.vmap(chacha.blocks, (0, None))(data, inputs).reshape(3, 2, 20_000)
    found = jax.vmap(lambda key: jnp.stack(bits.words(key, 2, 20_000, range(7, 19_000))))
    np.testing.assert_array_equal(jax.jit(found)(key_of(data)), expected[..., 7:19_000])
    np.testing.assert_array_equal(jax.random.bits(key_of(data[1]), (2, 20_000)), expected[1])


def test_a_secret_key_has_256_bits_from_the_system():
    data = np.array([jax.random.key_data(dpshift.secret_key()) for _ in range(64)])
    ones = np.unpackbits(data.view(np.uint8), axis=1).sum(axis=0)
    assert ones.shape == (256,)
    assert 0 < ones.min() <= ones.max() < 64


def test_it_splits_folds_compiles_and_pickles_and_stays_secret():
    key = pickle.loads(pickle.dumps(dpshift.secret_key()))
    made = jax.jit(lambda key: [*jax.random.split(key), jax.random.fold_in(key, 0), key])(key)
    assert all(map(keys.is_secret, made))
    seen = [jax.random.key_data(k) for k in made] + [jax.random.bits(key, (8,))]
    assert len(np.unique(seen)) == 40  # no part of one is part of another
    for dtype in (jnp.bfloat16, jnp.float32):
        assert 0.4 < jax.random.uniform(key, (999,), dtype).mean() < 0.6
    with jax.enable_x64(True):
        assert 0.4 < jax.random.uniform(key, (999,)).mean() < 0.6


def test_it_cannot_be_made_from_a_seed():
    with pytest.raises(dpshift.DpshiftError, match="cannot be made from a seed"):
        jax.random.key(0, impl=jax.random.key_impl(dpshift.secret_key()))
    assert not keys.is_secret(keys.key_from(0))
    assert not keys.is_secret(keys.ordinary(dpshift.secret_key()))
