"""The shift studies: train with several methods, and score every model on shifted test sets.

A kind of shift is one module here, such as `label.py`, and one entry in `registry.STUDIES`.
The module must define `scenarios(dataset, config)`, which returns a list of `Scenario`. It may
also define:

  DEFAULTS: its settings, which it reads from `config.shift`.
  DEFAULTS_BY_DATASET: for a dataset's name, the defaults that differ.
  IS_JUDGED_BY_WORST_GROUP: whether `verdict_metric` defaults to the worst group's score.
  unused_settings(scenarios): yields the settings that had no effect on these, with the reason.

A training method is an entry in `methods.METHODS`. The other modules serve every shift and method:
`plan` lists the runs from each method's `grid`, `run` trains one, and `scoring` measures it.
"""
