import jax
import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
# An accelerator's TF32 would blur the equivalence tests.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session")
def quick():
    """Settings for a shift study of a second or two. Full batches keep the accountant quick."""
    return {
        "seeds": (0, 1),
        "data": {"train_examples": 200},
        "train": {"epochs": 20},
        "sl": {"batch_size": 180, "learning_rate": 0.5, "noise_multipliers": (0.1, 5.0)},
    }
