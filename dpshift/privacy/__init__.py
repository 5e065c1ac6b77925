"""Everything that a privacy guarantee rests on.

A DP-SGD run is described by a `plan`. Each step takes its `keys`, draws a batch (`sampling`), sums
clipped gradients (`clipping`) and adds `noise`. `accounting` turns the plan into a `guarantee`, and
`search` does the same for hyperparameter tuning. `balancing` gives groups their own rates and clip
norms. The linear classifier instead spends a Gaussian-DP budget in shares, which a `ledger` lists.
docs/privacy.md has the argument.
"""
