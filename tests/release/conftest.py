import json
import os
import zipfile

import numpy as np
import pytest

import dpshift


@pytest.fixture
def known_keys(monkeypatch):
    """For tests of accuracy, which unlucky noise would fail.

    The keys are still ChaCha20's, so these tests share their compiled steps with the others.
    """
    monkeypatch.setattr(os, "urandom", np.random.default_rng(0).bytes)


@pytest.fixture(scope="session")
def data():
    x = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    return x, np.where(x[:, 0] + x[:, 1] > 0, "yes", "no")


@pytest.fixture(scope="session")
def release(data):
    """Full batches keep the accountant quick, and equal shapes share one compilation."""

    def release(data=data, model=None, **options):
        model = dpshift.models.LogisticRegression(2) if model is None else model
        usual = {"epsilon": 8.0, "classes": ["no", "yes"], "epochs": 10}
        return dpshift.release_model(model, data, **usual | options)

    return release


@pytest.fixture(scope="session")
def members():
    """A model file's header, and the bytes of its other members."""

    def members(path):
        with zipfile.ZipFile(path) as file:
            found = {name: file.read(name) for name in file.namelist()}
        return json.loads(found.pop("header.json")), found

    return members
