"""Pickles of `method="paper"` estimators open, and predict what they did when they were written.

Both were fitted under a secret key. They stand for users' files, so never make them again.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

STORED = {
    1: {"risks": [0.99909967, 0.43863335, 0.00298471], "margin": 1.0, "weight": 0.6883329},
    2: {"risks": [0.99635457, 0.68260844, 0.00571053], "margin": 0.02, "weight": 0.17049927},
}


@pytest.mark.parametrize("version", STORED)
def test_a_stored_pickle_of_the_paper_s_method_opens_whole(version):
    model = pickle.loads(Path(__file__).with_name(f"paper-v{version}.pickle").read_bytes())
    expected, rows = STORED[version], np.eye(3)
    for copy in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(copy.predict_proba(rows)[:, 1], expected["risks"], atol=1e-6)
        assert copy.predict(rows[::2]).tolist() == ["yes", "no"]
        assert "epsilon = 4 at delta = 1e-05" in str(copy.ledger_)
        (search,) = copy.searches_
        assert search.margin == pytest.approx(expected["margin"])
        assert search.weights[0] == pytest.approx(expected["weight"])
        projected = search.projection.apply(rows) @ search.projected_weights
        np.testing.assert_allclose(projected, search.weights, atol=1e-6)
