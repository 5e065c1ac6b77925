import contextlib
import csv
import dataclasses
import io
import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors import safe_open

import dpshift
import tiny_models
from dpshift import DpshiftError
from dpshift.cli import main, progress

STORED = Path(__file__).parent / "finetuned_1.npz"
LABELS = ["no", "yes"] * 40
TEXTS = [
    f"{'the' if n % 3 else 'a'} {'film' if n % 5 else 'meal'} was {'good' if n % 2 else 'bad'}"
    for n in range(80)
]
# Full batches keep the accountant quick.
REST = "--epsilon 50 --epochs 12 --batch_size 80 --learning_rate 0.1 --out model.npz"
TABLE = (
    f"finetune rows.csv --model bert --text note --label liked --classes no,yes --length 8 {REST}"
)
IMAGES = f"finetune images --model vit --classes no,yes {REST}"


pytestmark = pytest.mark.filterwarnings("ignore:epsilon 50 promises")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, known_keys):
    monkeypatch.chdir(tmp_path)
    for kind in ("bert", "gpt2", "vit"):
        tiny_models.write(kind, Path(kind))
    lines = [f"=p{n // 2},{TEXTS[n]},{LABELS[n]}\n" for n in range(80)]
    Path("rows.csv").write_text("who,note,liked\n" + "".join(lines))
    Path("test.csv").write_text("who,note,liked\n" + "".join(lines[:20]))


@pytest.fixture
def pixels():
    """Red and blue images with noise, which are also in a folder."""
    x = np.random.default_rng(0).integers(80, size=(80, 12, 12, 3), dtype=np.uint8)
    x[::2, ..., 0] += 170
    x[1::2, ..., 2] += 170
    for n, image in enumerate(x):
        Path("images", LABELS[n]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{LABELS[n]}/{n:02}.png")
    return x


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        found, printed = main.run(line.split()), capsys.readouterr()
        assert found == status, printed.err
        assert not status or printed.err.count("\n") == 1
        return printed

    return run


def column(printed, name):
    return [row[name] for row in csv.DictReader(io.StringIO(printed.out))]


def tensors(path):
    with safe_open(path, "np") as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata()


@pytest.mark.parametrize(("kind", "method"), [("bert", "lora"), ("gpt2", "head"), ("vit", "whole")])
def test_a_saved_model_predicts_as_the_trained_one_without_its_base(kind, method, monkeypatch):
    base, trained = dpshift.load_pretrained(kind), []
    x = np.tile(tiny_models.PIXELS, (40, 1, 1, 1)) if kind == "vit" else base.tokens(TEXTS, 8)
    labels = {} if kind == "gpt2" else {"y": LABELS, "classes": ["no", "yes"]}

    def recorded(*arguments, **options):
        trained.append(dpshift.release_model(*arguments, **options))
        return trained[0]

    monkeypatch.setattr("dpshift.release.finetuning.release_model", recorded)
    tuned = dpshift.finetune(base, x, epsilon=50, method=method, epochs=12, batch_size=80, **labels)
    tuned.save("model.npz")
    shutil.rmtree(kind)
    loaded = dpshift.load_model("model.npz")
    assert (loaded.statement, loaded.guarantee) == (tuned.statement, trained[0].guarantee)
    assert 49 < loaded.guarantee.epsilon <= 50
    assert str(Path.cwd()).encode() not in Path("model.npz").read_bytes()
    assert loaded.network.digest == tuned.network.digest != base.digest
    if kind == "gpt2":
        np.testing.assert_array_equal(loaded.losses(TEXTS), tuned.losses(x))
        np.testing.assert_allclose(loaded.losses(x), trained[0].outputs(x), rtol=1e-4)
        assert loaded.losses(x).mean() < dataclasses.replace(loaded, network=base).losses(x).mean()
    else:
        np.testing.assert_array_equal(loaded.predict_proba(x), tuned.predict_proba(x))
        np.testing.assert_allclose(loaded.predict_proba(x), trained[0].predict_proba(x), atol=1e-5)
        assert (loaded.predict(x) == LABELS).mean() > 0.9
    if kind == "bert":
        assert (loaded.predict(pd.DataFrame({"text": TEXTS})) == loaded.predict(TEXTS)).all()


def test_a_table_by_person_is_interrupted_resumed_and_not_trained_twice(run, monkeypatch):
    monkeypatch.setenv("DPSHIFT_CHECKPOINT_SECONDS", "0")
    shares = []

    def show(label, share):
        shares.append(round(12 * share))
        if len(shares) == 6:
            raise KeyboardInterrupt

    monkeypatch.setattr(progress, "showing", lambda title: contextlib.nullcontext(show))
    command = f"{TABLE} --unit who --test test.csv".replace("size 80", "size 40")
    assert main.run(command.split()) == 130
    assert not Path("model.npz").exists()
    printed = run(command)
    assert shares[5:] == [6, 6, 7, 8, 9, 10, 11, 12]
    assert "on 40 persons" in printed.out
    assert "reads the first 8 tokens" in printed.out
    assert "Pretrained: bert, tuned by LoRA of rank 8" in printed.out
    assert "shares persons with the training file" in printed.err
    assert not Path("model.npz.checkpoint").exists()
    assert "would spend a new budget" in run(command, 2).err

    Path("new.tsv").write_text("Note\twho\n a film was good\t=1+1\nthe meal was bad\tq\n")
    printed = run("predict model.npz new.tsv --keep who --delimiter tab")
    assert column(printed, "prediction") == ["yes", "no"]
    assert column(printed, "who") == ["'=1+1", "q"]


def test_images_are_classified_and_exported_with_the_statement(run, pixels):
    run(f"{IMAGES} --method head --image_size 12 --export out")
    printed, model = run("predict model.npz images"), dpshift.load_model("model.npz")
    assert column(printed, "prediction") == [Path(f).parent.name for f in column(printed, "file")]

    (head, about), (_, metadata) = tensors("out/head.safetensors"), tensors("out/model.safetensors")
    assert metadata["privacy_statement"] == about["privacy_statement"] == model.statement
    assert Path("out/PRIVACY.txt").read_text() == model.statement + "\n"
    assert json.loads(metadata["privacy_guarantee"])["epsilon"] == model.guarantee.epsilon
    assert json.loads(about["classes"]) == ["no", "yes"]
    features = dpshift.load_pretrained("out").features(pixels)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    odds = np.exp(features @ head["weight"].T + head["bias"])
    np.testing.assert_allclose(odds / odds.sum(1)[:, None], model.predict_proba(pixels), atol=1e-5)
    with pytest.raises(DpshiftError, match="export to a new one"):
        model.export("out")
    with pytest.raises(DpshiftError, match="is a classifier"):
        model.generate([""])


def test_a_language_model_learns_its_texts_scores_them_and_writes_more(run):
    command = f"finetune rows.csv --model gpt2 --text note --length 8 --test test.csv {REST}"
    printed = run(f"{command} --epochs 40 --export out".replace("0.1", "0.25")).out.splitlines()
    scored = [line for line in printed if line.startswith(("  this model", "  before tuning"))]
    after, before = (float(line.split()[-2]) for line in scored)
    assert after < before - 0.5
    losses = column(run("predict model.npz test.csv"), "loss")
    assert np.mean(list(map(float, losses))) == pytest.approx(after, abs=1e-4)

    model = dpshift.load_model("model.npz")
    assert dpshift.load_pretrained("out").digest == model.network.digest
    assert model.generate(["a meal"], temperature=0)[0] in ("a meal was good", "a meal was bad")
    drawn = model.generate([""] * 8, seed=0)
    assert drawn == model.generate([""] * 8, seed=0) != model.generate([""] * 8, seed=1)
    with pytest.raises(DpshiftError, match="prompt 1 fills all 8 tokens"):
        model.generate(["a", "very " * 9])
    with pytest.raises(DpshiftError, match="no classes; use its losses"):
        model.predict(TEXTS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("--model bert", "", "missing --model; name one such as"),
        ("--model bert", "--model ./bret", "there is no folder ./bret"),
        ("--model bert", "--model vit", "give it a folder of images"),
        ("--text note", "", "missing --text"),
        ("--text note", "--text notes", "notes"),
        ("--text note", "--text note,liked", "must name different columns"),
        ("rows.csv", "blank.csv", "every text is blank"),
        ("--classes no,yes", "", "missing --classes"),
        ("--classes no,yes", "--classes no,maybe", "line 3, column 'liked'"),
        ("--label liked --classes no,yes", "", "learns only from labels"),
        ("--length 8", "--length 41", "length"),
        ("--length 8", "--image_size 8", "--image_size does not apply to a table"),
        ("--length 8", "--method head --rank 2", "rank is for the method lora"),
        ("--length 8", "--method all", "--method"),
        ("--length 8", "--export bert", "export to a new one"),
        ("--length 8", "--export model.npz", "a folder of its own"),
        ("--length 8", "--test bert", "another kind of data"),
        ("--out model.npz", "--out test.csv", "is not a model"),
    ],
)
def test_a_wrong_command_gets_one_line_and_writes_nothing(old, new, message, run):
    def written():
        return {path: path.read_bytes() for path in Path().glob("[!.]*") if path.is_file()}

    Path("blank.csv").write_text("note,liked\n,no\n ,yes\n")
    before = written()
    assert message in run(TABLE.replace(old, new), 2).err
    assert written() == before
    assert not Path("model.npz.checkpoint").exists()


def test_without_the_extra_both_commands_name_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    for command in (TABLE, f"predict {STORED} rows.csv"):
        assert run(command, 2).err.endswith("run `pip install 'dpshift[pretrained]'`\n")


def test_the_defaults_follow_from_the_number_of_persons_and_not_of_rows(monkeypatch):
    def stop(model, data, **options):
        raise StopIteration({name: options[name] for name in ("batch_size", "learning_rate")})

    monkeypatch.setattr("dpshift.release.finetuning.release_model", stop)
    for rows in (30, 80):
        with pytest.raises(StopIteration) as stopped:
            dpshift.finetune("gpt2", TEXTS[:rows], epsilon=1, units=np.arange(rows) % 30)
        assert stopped.value.value == {"batch_size": 15, "learning_rate": 0.032}


def test_a_head_shows_progress_while_the_rows_are_read(monkeypatch):
    monkeypatch.setattr("dpshift.models.pretrained.backbone._POSITIONS_AT_ONCE", 8 * 20)
    shares, settings = [], {"epsilon": 50, "epochs": 2, "batch_size": 80, "length": 8}
    labels = {"y": LABELS, "classes": ["no", "yes"]}
    dpshift.finetune("bert", TEXTS, method="head", on_progress=shares.append, **labels, **settings)
    assert shares[:4] == pytest.approx([0.2375, 0.475, 0.7125, 0.95])
    assert (shares, shares[-1]) == (sorted(shares), 1)


def test_a_model_over_the_limit_on_files_opens_unless_it_is_packed(monkeypatch):
    dpshift.load_model(STORED).save("large.npz")
    with zipfile.ZipFile("large.npz") as file, zipfile.ZipFile("packed.npz", "w") as packed:
        for name in file.namelist():
            packed.writestr(name, file.read(name))
        packed.writestr("zeros.npy", bytes(10**6), zipfile.ZIP_DEFLATED)
    monkeypatch.setenv("DPSHIFT_MAX_FILE_BYTES", "1000")
    assert dpshift.load_model("large.npz").classes == ("no", "yes")
    with pytest.raises(DpshiftError, match="grows in unpacking by"):
        dpshift.load_model("packed.npz")


def test_a_file_of_version_1_predicts_as_it_did():
    model = dpshift.load_model(STORED)
    assert model.guarantee.epsilon == pytest.approx(50, abs=0.1)
    chances = model.predict_proba("test.csv")[:2, 1]
    np.testing.assert_allclose(chances, [0.000235, 0.999971], atol=1e-5)
    with pytest.raises(DpshiftError, match="give a list of texts"):
        model.predict("a good film")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header["guarantee"].update(epsilon=1), "states epsilon 1"),
        (lambda header, _: header.update(classes=["a", "b", "c"]), "head does not match"),
        (lambda header, _: header["texts"].update(length=99), "length"),
        (lambda header, _: header.update(format_version=2), "upgrade dpshift"),
        (lambda _, arrays: arrays.pop("files/tokenizer.json.npy"), "damaged"),
        (lambda _, arrays: arrays.pop("network/embeddings.LayerNorm.bias.npy"), "damaged"),
    ],
)
def test_a_changed_file_is_refused(change, message, members):
    header, arrays = members(STORED)
    change(header, arrays)
    with zipfile.ZipFile("changed.npz", "w") as file:
        for name, content in ({"header.json": json.dumps(header)} | arrays).items():
            file.writestr(name, content)
    with pytest.raises(DpshiftError, match=message):
        dpshift.load_model("changed.npz")
