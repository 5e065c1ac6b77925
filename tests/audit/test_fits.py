import jax
import pytest

import dpshift
from dpshift.audit import fits

pytestmark = pytest.mark.usefixtures("short_run")


def audited(name, **options):
    return dpshift.run_audit(name, quick=True, **options).findings[name]


@pytest.mark.parametrize("name", ["margin-paper", "featurizer", "names", "pairs", "figures"])
def test_the_real_code_passes(name):
    assert audited(name, trials=20).verdict == "not refuted"


@pytest.mark.parametrize("build", [fits.default_method, fits.whole_fit, fits.regression])
def test_a_real_fit_s_likelihood_ratio_is_within_what_its_mu_allows(build):
    """Under mu-GDP it is normal with mean mu^2 / 2 and deviation mu, or smaller."""
    _, claim, (game, *_) = build()
    for has_canary, sign in ((True, 1), (False, -1)):
        (odds,) = game(jax.random.key(has_canary + 0), has_canary)["likelihood ratio"]
        assert 0 < abs(sign * odds - claim.value**2 / 2) < 4 * claim.value


def test_unclipped_rows_give_a_likelihood_ratio_far_beyond_that(plant):
    plant("unclipped_rows")
    _, claim, (game, _) = fits.default_method()
    (odds,) = game(jax.random.key(0), True)["likelihood ratio"]
    assert odds > claim.value**2 / 2 + 20 * claim.value


def test_a_key_reused_in_the_descent_tells_the_neighbours_apart(plant):
    plant("reused_release_key")
    game = fits.default_method().games[1]
    without, with_canary = (
        game(jax.random.key(has_canary + 0), has_canary)["difference of two releases"][0]
        for has_canary in (False, True)
    )
    assert without < -10 < 10 < with_canary


@pytest.mark.parametrize(
    ("name", "bug"),
    [
        ("margin-paper", "unbounded_person"),
        ("featurizer", "unbounded_person"),
        ("pairs", "unbounded_person"),
        ("figures", "unbounded_person"),
    ],
)
def test_a_planted_bug_is_caught(plant, name, bug):
    plant(bug)
    assert audited(name, trials=20).verdict == "REFUTED"


@pytest.mark.parametrize("bug", ["half_the_release_noise", "no_threshold"])
def test_a_name_that_passes_too_easily_is_caught(plant, bug):
    plant(bug)
    assert audited("names", trials=300).verdict == "REFUTED"
