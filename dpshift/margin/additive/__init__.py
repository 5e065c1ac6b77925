"""The additive model of a raw table: a curve or a list of effects for each column, and a few pairs.

`survey` finds privately what each column holds, and so its `terms`, which sort cells into bins.
`basis` says which effects on those bins are likely, and `descent` learns them. `pairs` looks for
interactions. `fit` runs these on one budget, `figures` scores the result on held-out units, and
`effects` reads a fitted model. `docs/margin-privacy.md` bounds each use of the data.
"""
