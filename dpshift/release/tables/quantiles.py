"""The number of a column's quantiles."""

from dpshift.release.tables.encoder import KNOTS as KNOTS
