"""Pure functions that shift inputs, labels or subpopulations."""
