"""Clipping, noise, sampling and accounting: everything a guarantee rests on."""
