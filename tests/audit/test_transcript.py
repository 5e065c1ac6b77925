import threading

import jax
import numpy as np
import pytest

from dpshift.audit import estimator, transcript
from dpshift.audit.target import gaussian_target
from dpshift.privacy import noise
from dpshift.privacy.accounting import gaussian_epsilon
from dpshift.privacy.guarantee import Guarantee

KEY = jax.random.key(0)


def adaptive(key, has_canary):
    """What the canary adds to the second release depends on the first."""
    first = noise.release(key, np.array([1.0 * has_canary]), 0.5)
    second = noise.release(jax.random.fold_in(key, 1), np.tanh(first) * has_canary + 3, 2.0)
    return np.append(first, second)


@pytest.mark.parametrize("has_canary", [True, False])
def test_the_score_is_the_log_likelihood_ratio_of_what_was_released(has_canary):
    first, second = adaptive(KEY, has_canary)
    shift = np.tanh(first)
    expected = 0.5**2 * (first - 0.5) + 2.0**2 * shift * (second - 3 - shift / 2)
    assert transcript.game(adaptive)(KEY, has_canary)["likelihood ratio"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "leaky",
    [
        lambda key, has: adaptive(key, has) + has,
        lambda key, has: noise.release(key, np.zeros(1 + has), 1.0)[:1],
        lambda key, has: noise.release(key, np.zeros(1), 1.0 + has),
        lambda key, has: 0 * adaptive(key, has) if has else np.zeros(2),
    ],
    ids=["result", "shape", "mu", "count"],
)
def test_a_leak_beside_the_noisy_values_gives_the_neighbour_away(leaky):
    before = adaptive(KEY, True)
    scores = [transcript.game(leaky)(KEY, has)["likelihood ratio"][0] for has in (True, False)]
    assert scores == [np.inf, -np.inf]
    assert adaptive(KEY, True).tolist() == before.tolist()  # no listener is left behind


def test_half_the_noise_of_a_release_is_caught(plant):
    plant("half_the_release_noise")
    game = transcript.game(lambda key, has: noise.release(key, np.array([1.0 * has]), 1.0))
    target = gaussian_target(Guarantee(gaussian_epsilon(1.0, 1e-5), 1e-5, "Gaussian DP"), game)
    assert estimator.audit(KEY, "release", target, 150, 0.01, lambda share: None).is_refuted


def test_another_thread_s_fit_gets_its_own_noise():
    def other():
        found.append(noise.release(jax.random.key(9), np.zeros(1), 0.5))

    def fit(key, has_canary):
        (thread := threading.Thread(target=other)).start()
        thread.join()
        return adaptive(key, has_canary)

    found = []
    other()
    assert transcript.game(fit)(KEY, True) == transcript.game(adaptive)(KEY, True)
    assert found == [found[0]] * 3


def test_the_audit_replaces_no_function_of_the_product():
    def fit(key, has_canary):
        seen.add(noise.release)
        return adaptive(key, has_canary)

    seen = {noise.release}
    transcript.game(fit)(KEY, True)
    assert len(seen) == 1
