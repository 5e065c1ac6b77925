import json
import math
import shutil
from pathlib import Path

import pytest

from dpshift import DpshiftError
from dpshift.privacy.accounting import gaussian_epsilon, gaussian_mu
from dpshift.privacy.guarantee import Guarantee
from dpshift.release.ledger_file import LedgerFile, charge
from dpshift.storage import files

STORED = Path(__file__).with_name("ledger_1.json")


def enter(path, epsilon, total=None, unit="one row", threshold_delta=2e-8):
    return charge(path, total, Guarantee(epsilon, 1e-5, "Gaussian DP", unit), "y", threshold_delta)


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copy(STORED, tmp_path / "people.json"))


def test_fits_add_up_in_gaussian_dp_and_what_is_left_can_be_spent(tmp_path):
    enter(path := tmp_path / "people.json", 1, total=3)
    ledger = enter(path, 2)
    mu = math.hypot(gaussian_mu(1, 9e-6), gaussian_mu(2, 9e-6))
    assert ledger.epsilon == pytest.approx(gaussian_epsilon(mu, 9e-6))
    with pytest.raises(DpshiftError, match="would bring"):
        enter(path, ledger.epsilon_left + 0.011)
    assert 2.99 < enter(path, ledger.epsilon_left).epsilon <= 3
    assert len(LedgerFile.read(path).fits) == 3


def test_one_fit_may_take_the_whole_total_and_no_more(tmp_path):
    with pytest.raises(DpshiftError, match="would bring"):
        enter(tmp_path / "a", 1.001, total=1)
    assert not (tmp_path / "a").exists()
    assert enter(tmp_path / "a", 1, total=1).epsilon_left == 0


def test_a_version_1_ledger_still_counts_its_fits(stored):
    assert str(LedgerFile.read(stored)).startswith(
        "2 fits used epsilon = 1.47 of 2 at delta = 1e-05"
    )
    assert enter(stored, 1).epsilon == pytest.approx(1.84, abs=0.01)


def test_a_link_leads_to_the_one_ledger(stored):
    (link := stored.with_name("link")).symlink_to(stored)
    enter(link, 0.1)
    assert len(LedgerFile.read(stored).fits) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total": 5}, "total epsilon of 2, which cannot change"),
        ({"unit": "all rows of one patient"}, "protects one row"),
        ({"threshold_delta": 1e-6}, "no delta left"),
    ],
)
def test_a_refusal_leaves_the_ledger_as_it_was(stored, options, message):
    with pytest.raises(DpshiftError, match=message):
        enter(stored, 0.1, **options)
    assert stored.read_bytes() == STORED.read_bytes()


def test_two_fits_cannot_enter_at_once(stored):
    with files.locked(stored), pytest.raises(DpshiftError, match="another process"):
        enter(stored, 0.1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my notes", "is not a ledger"),
        ("", "is not a ledger"),
        (STORED.read_text()[:-40], "damaged"),
        (STORED.read_text().replace('"mu": 0', '"mu": NaN, "was": 0'), "damaged"),
        (json.dumps(json.loads(STORED.read_text()) | {"format_version": 2}), "upgrade"),
    ],
    ids=range(5),
)
def test_a_file_that_cannot_be_trusted_is_never_started_again(stored, content, message):
    stored.write_text(content)
    with pytest.raises(DpshiftError, match=message):
        enter(stored, 0.1, total=2)
    assert stored.read_text() == content
