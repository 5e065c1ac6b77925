"""Training by DP-SGD. Ordinary SGD is the plan with no clipping and no noise.

`train` checks its arguments into a `problem`, and hands that to the one driver in `loop`. The
driver compiles the pure `init` and `step` of `dp_sgd` into a `kernel`, and calls it on a `state`.
"""
