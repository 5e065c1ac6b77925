import csv
import io
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from sklearn import metrics

from dpshift.cli import main
from dpshift.data.readers.delimited import Dialect
from dpshift.privacy import keys
from dpshift.release import table_fit
from dpshift.release.tables import labelled
from dpshift.release.tables.labelled import HeldOutTable, LabelSpec

FIT = "fit train.csv --label sick --classes no,yes --epsilon 2 --out model"
HEADER = ["year", "dose", "town", "note", "who", "sick"]


def make_rows(count, seed):
    """A narrow range, a decimal, a category and a word each add to the risk."""
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        year, dose = random.integers(2009, 2017), round(random.normal(0, 3), 2)
        town, word = random.choice(["Köln", "São Paulo"]), random.choice(["pale", "well"])
        risk = (year - 2012.5) / 2 + dose / 3 + (town == "Köln") * 2 - (word == "well") * 2
        note = f"Looks {word}, said so"
        sick = "yes" if risk > 0 else "no"
        rows.append([str(year), str(dose), town, note, f"{'pq'[seed]}{number // 2}", sick])
    return rows


TRAIN, TEST = make_rows(2000, 0), make_rows(400, 1)


def write(name, rows, encoding="utf-8", **layout):
    with Path(name).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **layout).writerows(rows)


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("train.csv", [HEADER, *TRAIN])
    write("test.csv", [HEADER, *TEST])


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        assert main.run(line.split()) == status
        return capsys.readouterr()

    return run


def rows_of(printed):
    return list(csv.reader(io.StringIO(printed.out)))


def test_fit_reports_what_predict_delivers(run, monkeypatch):
    monkeypatch.setattr(keys, "secret_key", lambda: jax.random.key(0))
    printed = run(f"{FIT} --unit who --test test.csv")
    assert printed.err == ""
    assert "on 1,000 persons" in printed.out
    assert "2,000" not in printed.out
    assert "epsilon = 2 at delta = 1e-05 (unit: all rows of one who" in printed.out
    assert "not covered by the guarantee" in printed.out
    write("new.csv", [row[3::-1] for row in [HEADER, *TEST]])
    header, *rows = rows_of(run("predict model new.csv"))
    assert header == ["prediction", "probability_no", "probability_yes"]
    truth, predicted = [row[-1] for row in TEST], [row[0] for row in rows]
    expected = [
        metrics.accuracy_score(truth, predicted),
        metrics.balanced_accuracy_score(truth, predicted),
        metrics.roc_auc_score(truth, [float(row[2]) for row in rows]),
        max(map(truth.count, truth)) / len(truth),
        0.5,
        0.5,
    ]
    lines = [line for line in printed.out.splitlines() if line.startswith(("  this", "  major"))]
    reported = [float(word) for line in lines for word in line.split()[2:]]
    assert reported == pytest.approx(expected, abs=2e-3)
    assert expected[0] > 0.85


def test_a_messy_file_gives_the_clean_file_s_predictions(run):
    assert "voids the guarantee" in run(f"{FIT} --seed 3987654321").err
    assert json.loads(Path("model").read_text())["seeded"]
    assert "3987654321," not in Path("model").read_text()
    clean = run("predict model test.csv").out
    for name, rows in (("train.csv", TRAIN), ("test.csv", TEST)):
        messy = [[f" {c.upper().replace('.', ',')} " for c in r[::-1]] for r in [HEADER, *rows]]
        write(name, [["Export"], [], *messy[:9], [""] * 6, *messy[9:]], "cp1252", delimiter=";")
    assert run("predict model test.csv").out == clean
    run(f"{FIT} --seed 3987654321 --overwrite")
    assert run("predict model test.csv").out == clean


def test_predictions_can_be_matched_to_their_rows(run):
    run(f"{FIT} --drop who --seed 0")
    write("new.csv", [HEADER, TEST[0], [""] * 6, ["", "", "", "", "=1+1", ""], []])
    printed = run("predict model new.csv --keep Who,dose")
    assert [row[:2] for row in rows_of(printed)] == [
        ["Who", "dose"],
        ["q0", TEST[0][1]],
        ["'=1+1", ""],
    ]
    assert "blank lines get no prediction (1, the first at line 3)" in printed.err


def test_a_line_of_units_is_pointed_out(run):
    run(f"{FIT} --drop who --seed 0")
    assert not run("predict model test.csv").err
    write("new.csv", [HEADER, ["", "mg", "", "", "", ""], TEST[0], ["-"] * 6])
    warning = run("predict model new.csv").err
    assert "line 2 has only missing cells, or words in place of numbers" in warning
    assert "rows like it: 2" in warning


def test_a_lone_column_of_text_keeps_its_commas_and_empty_cells(run):
    write("train.csv", [[f"So {row[5]}", row[5]] for row in TRAIN], delimiter="\t")
    run(f"{FIT} --columns note,sick --text note --seed 0")
    Path("new.txt").write_text('Well, yes\n""\nOh, no\n')
    rows = rows_of(run("predict model new.txt --columns note"))
    assert (len(rows), rows[1][0], rows[3][0]) == (4, "yes", "no")
    assert "its commas may be text" in run("predict model new.txt", status=2).err


def test_a_model_is_replaced_only_when_asked_and_with_new_noise(run):
    assert "void" not in run(FIT).out
    first = json.loads(Path("model").read_text())
    assert "would spend a new budget" in run(FIT, status=2).err
    assert json.loads(Path("model").read_text()) == first
    run(f"{FIT} --overwrite")
    second = json.loads(Path("model").read_text())
    assert first["weights"] != second["weights"]
    assert first["terms"] != second["terms"]
    assert first["profile"] != second["profile"]


@pytest.mark.parametrize("command", [FIT, FIT.replace("fit", "train") + " --model logistic"])
@pytest.mark.parametrize(
    ("rows", "flags", "place"),
    [
        ([["zq7", "zq8", "no"]] * 2, "", "line 1 has 3 cells"),
        ([["zq7", "zq7", "sick"], ["a", "b", "no"]], "", "columns 1 and 2"),
        ([["zq7", "zq8", "no"], ["a", "b", "sick"], ["1", "2", "no"]], "", "line 1 looks like"),
        ([["a", "sick"], ["1", "zq7"]], "", "line 2, column 'sick'"),
        ([["a", "sick"], ["03/04/1977", "no"]], "", "line 2, column 'a'"),
        ([["a", "sick"], ["1,977", "no"], ["1,5", "no"]], "", "line 2, column 'a'"),
        ([["a", "b", "sick"], ["zq7", "", "no"], ["ZQ7", "", "no"]], "--unit a", "line 3, col"),
    ],
)
def test_no_error_quotes_a_private_cell(run, command, rows, flags, place):
    write("train.csv", rows)
    message = run(f"{command} {flags}", status=2).err
    assert place in message
    assert not [secret for secret in ("zq", "977") if secret in message.lower()]


def test_a_test_file_with_the_training_file_s_persons_is_pointed_out():
    write("test.csv", [HEADER, *TEST, TRAIN[0]])
    roles = labelled.ColumnRoles(LabelSpec("sick", ("no", "yes")), unit="who")
    training = labelled.TrainingTable.read(Path("train.csv"), roles, Dialect())
    with pytest.warns(UserWarning, match="shares persons with the training file"):
        HeldOutTable.read(Path("test.csv"), training, Dialect())


def test_three_classes_without_a_header_and_as_spreadsheet_text(run):
    names = {"20": "-1", "21": "+1", "22": "=A1"}
    rows = [[code, "filler words", name] for code, name in names.items()] * 200
    write("train.csv", rows)
    write("test.csv", [["|junk"], *([*row[:2], f"{row[2]}."] for row in rows[:3])])
    line = "fit train.csv --columns a,b,y --label y --classes -1,+1,=A1 --epsilon 10 --out model"
    line += " --seed 0"
    printed = run(f"{line} --categorical a --text b --delta 0.01 --test test.csv")
    assert "almost no privacy" in printed.err
    assert "too large for 600 rows" in printed.err
    assert "histograms" not in printed.out
    assert [row[0] for row in rows_of(run("predict model test.csv"))[1:]] == ["-1", "+1", "'=A1"]
    run(f"{line} --positive 1 --bounds a=20:22 --drop b --overwrite")
    assert json.loads(Path("model").read_text())["terms"][0]["knots"][::32] == [20, 22]
    predictions = [row[0] for row in rows_of(run("predict model test.csv"))[1:]]
    assert predictions == ["not +1", "+1", "not +1"]


def test_a_regression_reports_what_predict_delivers(run):
    line = "fit train.csv --label dose --task regression --epsilon 2 --out model --seed 0"
    printed = run(f"{line} --drop who --test test.csv --groups town --group_names Köln,Bonn").out
    header, *rows = rows_of(run("predict model test.csv --keep who"))
    assert (header, rows[0][0]) == (["who", "prediction"], "q0")
    r2 = metrics.r2_score([float(row[1]) for row in TEST], [float(row[1]) for row in rows])
    assert r2 > 0.1
    assert f"{r2:.4f}\n  their mean" in printed
    assert "Figures on 400 rows that were held out" in printed
    assert "Bonn   too few" in printed


def test_the_paper_s_method_still_fits_a_table(run):
    printed = run(f"{FIT} --drop who --method paper --selection accuracy --epsilon 8 --seed 0")
    assert "margin search" in printed.out
    assert "not used" in printed.err
    predicted = [row[0] for row in rows_of(run("predict model test.csv"))[1:]]
    assert metrics.accuracy_score([row[-1] for row in TEST], predicted) > 0.8


def test_train_on_a_table_takes_the_better_route_unless_dp_sgd_is_asked_for(run):
    printed = run(f"{FIT.replace('fit', 'train')} --drop who --threshold 0.2")
    assert "running `fit`" in printed.err
    assert "above a probability of 0.2" in printed.out
    assert "dose" in run("explain model").out


def test_a_ledger_stops_the_fit_that_would_pass_its_total(run):
    line = f"{FIT} --epsilon 1 --ledger people.json --overwrite"
    assert "give --total_epsilon" in run(line, status=2).err
    assert "Ledger: 1 fit used epsilon = 1 of 1.5" in run(f"{line} --total_epsilon 1.5").out
    assert "2 fits used epsilon = 1.47 of 1.5" in run(line).out
    before = Path("model").read_text(), Path("people.json").read_text()
    assert "would bring" in run(line, status=2).err
    assert "has no column" in run(f"{line} --epsilon 0.1 --drop absent", status=2).err
    assert (Path("model").read_text(), Path("people.json").read_text()) == before


def test_a_rare_class_moves_the_threshold_and_a_flag_undoes_it(run):
    random = np.random.default_rng(0)
    risks = random.choice([0.02, 0.2], 4000)
    write(
        "train.csv", [["a", "sick"], *([r, "yes" if random.random() < r else "no"] for r in risks)]
    )
    write("new.csv", [["a"], [0.02], [0.2]])
    assert "--threshold accuracy undoes it" in run(f"{FIT} --seed 0").out
    assert [row[0] for row in rows_of(run("predict model new.csv"))[1:]] == ["no", "yes"]
    assert "Threshold" not in run(f"{FIT} --seed 0 --threshold accuracy --overwrite").out
    assert [row[0] for row in rows_of(run("predict model new.csv"))[1:]] == ["no", "no"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit --label sick", "name the training file"),
        ("fit train.csv --label sick --out model", "missing --classes and --epsilon"),
        (FIT.replace("train", "absent"), "no file absent.csv"),
        (f"{FIT} --epsilon 0", "--epsilon must be a number above 0"),
        (f"{FIT} --epsilon inf", "--epsilon must be"),
        (f"{FIT} --delta 1", "--delta must be"),
        (f"{FIT} --seed -1", "--seed must be"),
        (FIT.replace("no,yes", "no,maybe"), "column 'sick': the label is not among"),
        (FIT.replace("no,yes", "no,NO"), "two or more different labels"),
        (f"{FIT} --label yes", "is also a class"),
        (f"{FIT} --label yes.", "is also a class"),
        (f"{FIT} --out test.csv", "exists and is not a model"),
        (f"{FIT} --positive maybe", "not among --classes"),
        (f"{FIT} --drop yaer", "no column 'yaer'"),
        (f"{FIT} --drop year,dose,town,note,who", "no column left"),
        (f"{FIT} --unit who --text who", "--unit and --text both"),
        (f"{FIT} --unit=", "--unit is blank"),
        (f"{FIT} --bounds year=2016", "COLUMN=LOW:HIGH"),
        (f"{FIT} --bounds year=2016:2009", "upper bound of year"),
        (f"{FIT} --class_weight maybe=2", "CLASS=WEIGHT"),
        (f"{FIT} --threshold 2", "--threshold must be"),
        (f"{FIT} --out ./train.csv", "would overwrite an input"),
        (f"{FIT} --out test.csv --test test.csv", "would overwrite an input"),
        (f"{FIT} --out nowhere/model", "cannot write --out"),
        (f"{FIT} --out .", "is a folder"),
        (f"{FIT} --test train.csv", "held out"),
        (f"{FIT} --test narrow.csv", "narrow.csv: the header has no column 'year'"),
        (
            FIT.replace("train", "blank") + " --unit who",
            "missing at blank.csv: line 3, column 'who'",
        ),
        (FIT.replace("train", "cased") + " --unit who", "line 3, column 'who' differ only in case"),
        (f"{FIT} --out test.csv --overwrite", "exists and is not a model"),
        (f"{FIT} --accept dose", "--accept is for the columns of --test"),
        (f"{FIT} --test test.csv --accept sick", "which the model does not use"),
        (f"{FIT} --bounds year=1:2,Year=3:4", "names 'Year' twice"),
        (f"{FIT} --class_weight yes=2,yes=3", "names a class twice"),
        (f"{FIT} --test=", "--test is blank"),
        (f"{FIT} --categories north,south", "COLUMN=VALUE,VALUE"),
        (f"{FIT} --held_out 0", "--held_out must be"),
        (f"{FIT} --ledger model --total_epsilon 3", "name one file"),
        (f"{FIT} --method paper --threshold balanced", "need the default method"),
        (f"{FIT} --sheet a", "--sheet does not apply"),
        ("predict model test.csv --out train.csv", "Unknown command line flag 'out'"),
        ("predict model", "name the model and the table"),
        ("predict test.csv model", "not a dpshift model"),
    ],
)
def test_bad_input_gets_one_line_before_anything_is_spent(line, message, run, monkeypatch):
    monkeypatch.setattr(table_fit, "fit_checked", lambda *_, **__: pytest.fail("training started"))
    write("narrow.csv", [row[1:] for row in [HEADER, *TEST[:2]]])
    for name, person in (("blank.csv", " "), ("cased.csv", "P0")):
        write(name, [HEADER, TRAIN[0], [*TRAIN[1][:4], person, "no"]])
    printed = run(line, status=2)
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
    assert not Path("model").exists()
