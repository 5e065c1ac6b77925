import sys

import dpshift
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
    unshifted = results.table.query("method == 'erm' and metric == 'accuracy' and severity == 0")
    assert unshifted.value.item() > 0.85
    assert main.run(["label", f"--config={tmp_path}/a/config.json", f"--out={tmp_path}/b"]) == 2
    assert "does not hold the model" in capsys.readouterr().err


def test_a_record_of_a_dataset_from_python_is_not_rerun_on_another(tmp_path, capsys, quick):
    settings = quick | {"study": "label", "methods": "erm", "sl": {}, "seeds": 0}
    dpshift.run_study(settings, tmp_path / "a", dataset=dpshift.load_dataset("digits").halves())
    assert main.run(["label", f"--config={tmp_path}/a/config.json", f"--out={tmp_path}/b"]) == 2
    assert "does not hold the dataset" in capsys.readouterr().err
