"""Pretrained transformers by their names on Hugging Face, or from folders.

`backbone.load` returns a `Pretrained`: it finds the files (`hub`), builds the network
(`architectures`), and prepares texts (`texts`) or images (`images`). `tuning` makes it a
model to train, and `language` scores and writes texts. All of this needs the `pretrained` extra,
which is imported only then.
"""

from dpshift.models.pretrained.backbone import Pretrained, load

load_pretrained = load  # its public name

__all__ = ["Pretrained", "load", "load_pretrained"]
