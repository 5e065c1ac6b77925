"""Pretrained transformers by their names on Hugging Face, or from folders.

`backbone.load` returns a `Pretrained`: it finds the files (`hub`), builds the network
(`architectures`), and prepares texts (`texts`) or images (`images`). All of this needs the
`pretrained` extra, which is imported only then.
"""

from dpshift.models.pretrained.backbone import Pretrained, load

__all__ = ["Pretrained", "load"]
