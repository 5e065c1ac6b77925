"""Private models to hand to others, with their privacy statements and their files.

There are two ways to make one. `table_fit.fit_table` fits an additive model to a raw table
(`dpshift fit`), and `training.release_model` trains any Flax model by DP-SGD (`dpshift train`).
`loading.load_model` opens the file of either, and both predict through `prediction.PrivateModel`.

This module imports nothing, so that `dpshift fit` does not wait for Flax to load.
"""
