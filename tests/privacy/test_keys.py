"""The secret key's generator, against RFC 8439."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpshift
from dpshift import hardware
from dpshift.privacy import chacha, keys


def words(text):
    return jnp.frombuffer(bytes.fromhex(text), jnp.uint32)


def key_of(data):
    return jax.random.wrap_key_data(data, impl=chacha.KIND)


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
@pytest.mark.parametrize("count", [64, 2000, 70_000], ids=["rows", "words", "OpenSSL"])
def test_a_key_s_bits_are_the_vectors_of_appendix_a_1(key, block, start, count):
    found = jax.random.bits(key_of(words(key)), (count,))
    assert np.asarray(found[16 * block :][:8]).tobytes().hex() == start


def test_openssl_and_xla_give_one_stream_from_any_block_and_under_vmap(monkeypatch):
    data, firsts, found = jnp.arange(24, dtype=jnp.uint32).reshape(3, 8), jnp.array([0, 7, 99]), []
    for kind in hardware.KINDS:
        monkeypatch.setenv(hardware.VARIABLE, kind)
        streams = jax.jit(jax.vmap(lambda key, first: chacha.stream(key, first, 70_001)))
        assert ("callback" in streams.lower(data, firsts).as_text()) == (kind == "cpu")
        found.append(streams(data, firsts))
    np.testing.assert_array_equal(*found)
    np.testing.assert_array_equal(found[0][1, :16], chacha.stream(data[1], 0, 128)[112:])


def test_a_step_s_keys_are_its_own():
    key = dpshift.secret_key()
    made = [keys.of_step(key, *numbers) for numbers in ((0, 0), (0, 1), (1, 0))]
    assert [keys.is_secret(own) for own in made[0]] == [True, False, True]
    seen = np.concatenate([jax.random.key_data(own) for three in made for own in three])
    assert len(np.unique(seen)) == 3 * 18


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
