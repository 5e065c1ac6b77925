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
        """Each of its trials is a whole fit from Python, or a step on many rows."""
        return self.trials < 10_000


_SGD = (100_000, 10_000)

MECHANISMS = {
    "gaussian": Entry("sgd.targets.gaussian", "one full-batch step of DP-SGD", 10**6, 100_000),
    "one-pass": Entry("sgd.targets.one_pass", "PrivateStep with one-pass clipping", *_SGD),
    "chunked": Entry("sgd.targets.chunked", "the same in chunks smaller than a batch", *_SGD),
    "sharded": Entry("sgd.targets.sharded", "the same with a batch over two devices", *_SGD),
    "stacked": Entry("sgd.targets.stacked", "the stack of runs under train_stacked", *_SGD),
    "streamed": Entry("sgd.targets.streamed", "the same with rows read chunk by chunk", *_SGD),
    "bfloat16": Entry("sgd.targets.bfloat16", "the same with the model in half precision", *_SGD),
    "dp-is-sgd": Entry("sgd.targets.balanced", "the same with small groups drawn more", *_SGD),
    "persons": Entry("sgd.targets.persons", "the same with a person as the unit", *_SGD),
    "reused-key": Entry("sgd.targets.reused_key", "two runs given one secret key", 10_000, 1024),
    "low-bits": Entry("sgd.targets.low_bits", "the last bits, in float32 and float64", *_SGD),
    "many-rows": Entry("sgd.targets.many_rows", "a person with 12,000 rows among 2,048", 2000, 512),
    "margin": Entry("margin.default", "the classifier's default method", 200, 25),
    "margin-paper": Entry("margin.paper", "the poster's method", 2000, 50),
    "featurizer": Entry("tables.featurizer", "the private quantiles of a table", 2000, 200),
    "table": Entry("tables.whole_fit", "all of `dpshift fit`: quantiles and classifier", 150),
}
