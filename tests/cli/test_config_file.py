import sys

from dpshift.cli import main
from dpshift.studies import store

MODEL = """
from __future__ import annotations
import flax.linen as nn

class Mine(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.classes)(nn.tanh(nn.Dense(32)(x.reshape(len(x), -1))))
"""
CONFIG = """
import optax
from ml_collections import ConfigDict
from my_own_model import Mine

def get_config():
    return ConfigDict({"model": Mine, "optimizer": optax.adam, "erm": {"learning_rate": 0.01}})
"""


def test_a_config_file_brings_its_own_model_which_a_record_cannot_replace(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_own_model.py").write_text(MODEL)
    (tmp_path / "mine.py").write_text(CONFIG)
    quick = ["--config.seeds=0", "--config.methods=erm", "--config.train.epochs=5"]
    assert main.run(["label", f"--config={tmp_path}/mine.py", f"--out={tmp_path}/a", *quick]) == 0
    results = store.load(tmp_path / "a")
    assert results.record["own_parts"] == {"model": "Mine", "optimizer": "adam"}
    assert results.table.query("severity == 0").value.item() > 0.85
    assert main.run(["label", f"--config={tmp_path}/a/config.json", f"--out={tmp_path}/b"]) == 2
    assert "does not hold the model" in capsys.readouterr().err
