"""Attacks on DP-SGD, in each of the ways that it can run."""
