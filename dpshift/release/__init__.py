"""One DP-SGD model to hand to others: trained to a target epsilon, and saved with its statement."""

from dpshift.release.network_model import load_model
from dpshift.release.training import release_model

__all__ = ["load_model", "release_model"]
