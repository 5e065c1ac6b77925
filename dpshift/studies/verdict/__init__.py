"""Judges whether each method is more robust than ordinary training (ERM).

compared.py  arranges a study's results by method and by shift;
samples.py   gives a score its errors from seeds and from test rows;
baseline.py  makes ERM's curves from its checkpoints;
curve.py     reads effective robustness off them, with an interval;
judge.py     turns intervals into answers, and says what would settle an open one;
table.py     hands those to the user as a DataFrame.
"""
