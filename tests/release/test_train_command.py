import contextlib
import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dpshift
from dpshift.cli import main, progress
from dpshift.storage.files import locked

REST = "--classes no,yes --epsilon 8 --epochs 10 --out model"
TABLE = f"train rows.csv --label sick --buckets 64 {REST}"


@pytest.fixture(autouse=True)
def files(data, tmp_path, monkeypatch, known_keys):
    monkeypatch.chdir(tmp_path)
    x, y = data
    np.savez("rows.npz", x=x, y=y)
    notes = np.where(y == "yes", "looks pale", "looks well")
    lines = [f"=p{n // 2},{x[n, 2]:.2f},{notes[n]},{y[n]}\n" for n in range(200)]
    Path("rows.csv").write_text("who,dose,note,sick\n" + "".join(lines))
    Path("test.csv").write_text("who,dose,note,sick\n" + "".join(lines[:50]))


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        found, printed = main.run(line.split()), capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


def rows_of(printed):
    return list(csv.DictReader(io.StringIO(printed.out)))


def test_a_table_by_person_is_interrupted_resumed_and_not_trained_twice(run, data, monkeypatch):
    monkeypatch.setenv("DPSHIFT_CHECKPOINT_SECONDS", "0")
    shares = []

    def show(label, share):
        shares.append(share)
        if len(shares) == 6:
            raise KeyboardInterrupt

    monkeypatch.setattr(progress, "showing", lambda title: contextlib.nullcontext(show))
    command = f"{TABLE} --unit who --bounds dose=-3:3 --test test.csv"
    run(command, 130)
    assert not Path("model").exists()
    assert "differs in its epsilon" in run(f"{command} --epsilon 7", 2).err
    printed = run(command)
    assert shares[5:] == [0.6, 0.6, 0.7, 0.8, 0.9, 1.0]
    assert "on 100 persons" in printed.out
    assert "200" not in printed.out.partition("test rows")[0]  # the number of rows is private
    assert "unit: all rows of one who" in printed.out
    assert not Path("model.checkpoint").exists()

    rows = rows_of(run("predict model test.csv --keep who"))
    assert list(rows[0]) == ["who", "prediction", "probability_no", "probability_yes"]
    assert rows[0]["who"] == "'=p0"
    accuracy = np.mean([row["prediction"] for row in rows] == data[1][:50])
    assert accuracy > 0.7
    assert f"this model {accuracy:.4f}" in " ".join(printed.out.split())

    saved = Path("model").read_bytes()
    assert "would spend a new budget" in run(command, 2).err
    assert Path("model").read_bytes() == saved
    run(f"{command} --overwrite")
    assert Path("model").read_bytes() != saved


def test_no_cell_reaches_the_file(run, members):
    command = f"{TABLE} --unit who --learning_rate 0.1"  # a probe's would be noisy, as the weights
    run(command)
    lines = Path("rows.csv").read_text().splitlines()
    lines[1:3] = ["someone,1e9,rare words,no", "someone,text,7,no"]
    Path("rows.csv").write_text("\n".join(lines))
    run(f"{command} --out other")
    headers = [members(name)[0] for name in ("model", "other")]
    for header in headers:
        assert np.shape(header["inputs"]["table"]["profile"].pop("shares")) == (2, 320)
    assert headers[0] == headers[1]
    assert members("model")[1].keys() == members("other")[1].keys()


def test_arrays_are_tuned_by_person_with_no_progress_in_a_log(run, data, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    np.savez("rows.npz", x=data[0], y=data[1], unit=np.arange(200) // 2)
    printed = run(f"train rows.npz {REST} --learning_rate 0.1,0.3 --delta 0.01 --threshold 0.2")
    assert printed.err.count("\n") == 1
    assert "delta 0.01 is too large for 100 persons" in printed.err
    assert "Whole search: " in printed.out
    assert "This run: " in printed.out
    assert "all rows of one person" in printed.out
    assert "only to a model of a table" in run("predict model rows.npz --decimal comma", 2).err
    rows = rows_of(run("predict model rows.npz --keep unit"))
    assert [row["unit"] for row in rows[:3]] == ["0", "0", "1"]
    assert all((r["prediction"] == "yes") == (float(r["probability_yes"]) >= 0.2) for r in rows)


def test_images_take_the_size_and_colours_of_the_flags(run):
    for number in range(40):
        label, shade = ("no", "black") if number % 2 else ("yes", "white")
        (folder := Path("scans", label, f"p{number // 2}")).mkdir(parents=True)
        Image.new("RGB", (5 + number, 7), shade).save(folder / "scan.png")
    command = f"train scans {REST} --image_size 3x2 --colour grey --epsilon 50"
    assert "add --unit" in run(command, 2).err
    assert (
        "scan.png: the label is not among" in run(f"{command} --unit p".replace("yes", "a"), 2).err
    )
    printed = run(f"{command} --unit patient")
    assert "on 20 persons" in printed.out
    assert "almost no privacy" in printed.err
    assert dpshift.load_model("model").input_spec.shape == (2, 3, 1)
    rows = rows_of(run("predict model scans"))
    assert [row["prediction"] for row in rows] == [Path(row["file"]).parts[1] for row in rows]
    assert len(rows) == 40


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"train absent.csv {REST}", "no file or folder"),
        (f"train rows.csv {REST}", "missing --label"),
        (f"{TABLE} --learning_rate 0.1,fast", "--learning_rate must be"),
        (f"{TABLE} --model grey_cnn", "needs images"),
        (f"{TABLE} --model forest", "unknown --model"),
        (f"{TABLE} --colour grey", "does not apply to a table"),
        (f"{TABLE} --threshold 2", "--threshold must be"),
        (f"{TABLE} --seed 1", "Unknown command line flag"),
        (f"{TABLE} --out rows.csv", "overwrite an input"),
        (f"{TABLE} --out rows.npz", "exists"),
        (f"{TABLE} --test absent.csv", "absent.csv"),
        (f"train rows.npz {REST} --drop x", "does not apply to an .npz"),
        (f"train rows.npz {REST} --unit who", "no array 'who'"),
        ("train rows.npz --classes a,no --epsilon 1 --out model", "of y: the label is not among"),
        (f"train rows.npz {REST} --score f1 --clip_norm 1,2", "unknown --score"),
        (f"train rows.npz {REST} --score auc", "--score chooses among the trials"),
        (f"{TABLE} --out rows.npz --overwrite", "is not a model"),
        (f"train . {REST}", "within the training images"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(run, command, message):
    printed = run(command, 2)
    assert message in printed.err
    assert printed.err.count("\n") == 1
    assert not list(Path().glob("model*"))


def test_the_limits_on_input_hold(run, monkeypatch):
    Path("scans").mkdir()
    assert "DPSHIFT_MAX_IMAGE_SIDE" in run(f"train scans {REST} --image_size 5000", 2).err
    monkeypatch.setenv("DPSHIFT_MAX_ROWS", "100")
    models = [
        Path(__file__).parents[1] / n
        for n in ("release/version_1.npz", "release/tables/version_1.json")
    ]
    for command in (
        TABLE,
        f"train rows.npz {REST}",
        *(f"predict {shutil.copy(m, '.')} rows.csv" for m in models),
    ):
        assert "DPSHIFT_MAX_ROWS" in run(command, 2).err


def test_a_second_writer_is_refused(run):
    with locked(Path("model")):
        assert "another process" in run(TABLE, 2).err
