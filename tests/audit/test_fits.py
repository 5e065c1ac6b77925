import jax
import pytest

import dpshift
from dpshift.audit import margin, tables


def audited(name, **options):
    return dpshift.run_audit(name, quick=True, **options).findings[name]


@pytest.mark.parametrize("name", ["margin-paper", "featurizer"])
def test_the_real_code_passes(name):
    assert audited(name, trials=30).verdict == "not refuted"


@pytest.mark.parametrize("build", [margin.default, tables.whole_fit])
def test_a_real_fit_s_likelihood_ratio_is_within_what_its_mu_allows(build):
    """Under mu-GDP it is normal with mean mu^2 / 2 and deviation mu, or smaller."""
    _, claim, (game,) = build()
    for has_canary, sign in ((True, 1), (False, -1)):
        (odds,) = game(jax.random.key(has_canary + 0), has_canary)["likelihood ratio"]
        assert 0 < abs(sign * odds - claim.value**2 / 2) < 4 * claim.value


@pytest.mark.parametrize(
    ("name", "bug", "trials"),
    [
        ("margin", "unclipped_rows", 16),
        ("margin-paper", "unbounded_person", 30),
        ("featurizer", "unbounded_person", 30),
        ("featurizer", "reused_release_key", 30),
        ("featurizer", "half_the_release_noise", 200),
    ],
)
def test_a_planted_bug_is_caught(plant, name, bug, trials):
    plant(bug)
    assert audited(name, trials=trials).verdict == "REFUTED"
