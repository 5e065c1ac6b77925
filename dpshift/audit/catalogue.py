"""The mechanisms that can be audited. It imports none of them, so that help comes at once."""

from typing import NamedTuple


class CatalogueEntry(NamedTuple):
    """One mechanism's line in the catalogue.

    Attributes:
      builder: a function of no arguments that returns its `AuditTarget`, by its dotted name under
        `dpshift.audit`.
      about: its line in `dpshift audit --help`.
      trials: the default number of trials on each neighbour.
      quick_trials: that under `--quick`, which leaves the mechanism out if this is 0.
    """

    builder: str
    about: str
    trials: int
    quick_trials: int = 0

    @property
    def is_slow(self) -> bool:
        """Whether each trial is costly: a whole fit from Python, or a step on many rows."""
        return self.trials < 10_000


_SGD = (100_000, 10_000)

MECHANISMS = {
    "gaussian": CatalogueEntry(
        "sgd.targets.gaussian", "one full-batch step of DP-SGD", 10**6, 100_000
    ),
    "one-pass": CatalogueEntry("sgd.targets.one_pass", "PrivateStep with one-pass clipping", *_SGD),
    "chunked": CatalogueEntry(
        "sgd.targets.chunked", "the same in chunks smaller than a batch", *_SGD
    ),
    "sharded": CatalogueEntry(
        "sgd.targets.sharded", "the same with a batch over two devices", *_SGD
    ),
    "stacked": CatalogueEntry(
        "sgd.targets.stacked", "the stack of runs under train_stacked", *_SGD
    ),
    "streamed": CatalogueEntry(
        "sgd.targets.streamed", "the same with rows read chunk by chunk", *_SGD
    ),
    "bfloat16": CatalogueEntry(
        "sgd.targets.bfloat16", "the same with the model in half precision", *_SGD
    ),
    "dp-is-sgd": CatalogueEntry(
        "sgd.targets.balanced", "the same with small groups drawn more", *_SGD
    ),
    "balanced": CatalogueEntry(
        "sgd.targets.counted", "the same with rates and clip norms from noisy counts", *_SGD
    ),
    "persons": CatalogueEntry("sgd.targets.persons", "the same with a person as the unit", *_SGD),
    "reused-key": CatalogueEntry(
        "sgd.targets.reused_key", "two runs given one secret key", 10_000, 1024
    ),
    "low-bits": CatalogueEntry(
        "sgd.targets.low_bits", "the last bits, in float32 and float64", *_SGD
    ),
    "many-rows": CatalogueEntry(
        "sgd.targets.many_rows", "a person with 12,000 rows among 2,048", 2000, 512
    ),
    "probe": CatalogueEntry(
        "sgd.release_probe.target", "the probe that sets a release's defaults", 500, 100
    ),
    "margin": CatalogueEntry("fits.default_method", "the classifier's default method", 200, 25),
    "margin-paper": CatalogueEntry(
        "fits.paper_method", "the classifier's published method", 2000, 50
    ),
    "featurizer": CatalogueEntry("fits.featurizer", "the survey of a table's columns", 400, 100),
    "names": CatalogueEntry("fits.names", "the threshold on categories and words", 2000, 200),
    "pairs": CatalogueEntry("fits.pairs", "the search for interactions", 500, 100),
    "figures": CatalogueEntry("fits.figures", "the figures that a model stores", 500, 100),
    "table": CatalogueEntry("fits.whole_fit", "all of `dpshift fit`, for classes", 300),
    "regression": CatalogueEntry("fits.regression", "all of `dpshift fit`, for a number", 300),
}
