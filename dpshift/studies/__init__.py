"""Studies: many runs, planned from one config, with their results in one folder.

`run_study` takes every kind of study through four stages:

  config.py   lays the user's settings over the defaults of the study and its dataset;
  plan.py     loads the data, lists the runs, and checks everything, the folder included;
  run.py      makes the runs that the folder lacks, and stores each one as it finishes;
  results.py  holds the table of measurements, and selects each method's best settings.

`registry.py` names the kinds of study. `shift/` and `margin/` plan and measure their runs.
"""
