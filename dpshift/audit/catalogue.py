"""The mechanisms that can be audited. It imports none of them, so that help comes at once."""

from typing import NamedTuple


class Entry(NamedTuple):
    """`builder` names a function of no arguments in this package, which returns a `Target`.

    The counts are trials a side. The quick form leaves out an entry with no `quick_trials`.
    """

    builder: str
    about: str
    trials: int
    quick_trials: int = 0

    @property
    def is_slow(self) -> bool:
        """Each of its trials is a whole fit from Python."""
        return not self.builder.startswith("sgd.")


_SGD = (200_000, 10_000)

MECHANISMS = {
    "gaussian": Entry("sgd.targets.gaussian", "one full-batch step of DP-SGD", 10**6, 100_000),
    "one-pass": Entry("sgd.targets.one_pass", "DP-SGD on Poisson batches, in one pass", *_SGD),
    "chunked": Entry("sgd.targets.chunked", "the same in chunks smaller than a batch", *_SGD),
    "hosted": Entry("sgd.targets.hosted", "with chunks launched from Python", *_SGD),
    "stacked": Entry("sgd.targets.stacked", "as the stack of runs that training uses", *_SGD),
    "sharded": Entry("sgd.targets.sharded", "with each batch split over two devices", *_SGD),
    "bfloat16": Entry("sgd.targets.bfloat16", "with the model in half precision", *_SGD),
    "dp-is-sgd": Entry("sgd.targets.balanced", "with small groups drawn more often", *_SGD),
    "persons": Entry("sgd.targets.persons", "with all rows of one person as the unit", *_SGD),
    "margin": Entry("margin.default", "the classifier's default method", 300, 25),
    "margin-paper": Entry("margin.paper", "the poster's method", 2000, 50),
    "featurizer": Entry("tables.featurizer", "the private quantiles of a table", 2000, 200),
    "table": Entry("tables.whole_fit", "all of `dpshift fit`: quantiles and classifier", 200),
}
