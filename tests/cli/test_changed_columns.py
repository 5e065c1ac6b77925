"""A new file whose columns changed form gives the same predictions, or the column is named."""

import contextlib
import io
import json
import zipfile

import numpy as np
import pandas as pd
import pytest

import dpshift
from dpshift.cli import main
from dpshift.privacy import keys
from dpshift.privacy.accounting import gaussian_mu
from dpshift.release.tables import profile

LABEL = "--label sick --classes no,yes --epsilon 1"


def made_up(count, seed):
    rng = np.random.default_rng(seed)
    days = pd.Timestamp("2012-01-01") + pd.to_timedelta(rng.integers(0, 700, count), "D")
    table = pd.DataFrame(
        {
            "id": [f"k{seed}x{number}" for number in range(count)],
            "day": days.strftime("%Y-%m-%d"),
            "wait": rng.integers(100, 2000, count),
            "owed": rng.normal(0, 50, count).round(2),
            "smokes": rng.choice(["no", "yes"], count),
            "city": rng.choice(["Москва", "Казань"], count),
            "note": [f"пациент номер {n} чувствует себя хорошо" for n in range(count)],
        }
    )
    return table.assign(
        sick=np.where(table.wait + 900 * (table.smokes == "yes") > 1500, "yes", "no")
    )


NEW = made_up(40, 1)


def run(line):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return main.run(line.split()), out.getvalue(), err.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changed")
    made_up(2000, 0).to_csv(folder / "train.csv", index=False)
    return folder


@pytest.fixture(scope="module", params=["fit", "train --buckets 64 --epochs 2"])
def model(request, folder):
    path = folder / request.param.split()[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keys, "secret_key", lambda: keys.key_from(0))
        status, _, err = run(f"{request.param} {folder}/train.csv {LABEL} --epsilon 5 --out {path}")
    assert status == 0, err
    return path


@pytest.fixture
def predict(model, tmp_path):
    def predict(table, flags="", **layout):
        table.to_csv(tmp_path / "new.csv", index=False, **layout)
        return run(f"predict {model} {tmp_path}/new.csv {flags}")

    return predict


def test_usual_rows_and_selections_of_them_get_no_word(predict):
    for rows in (made_up(1000, 2), NEW[:1], NEW[:3], NEW[NEW.smokes == "no"], NEW[NEW.wait > 1200]):
        assert predict(rows)[::2] == (0, "")


def test_other_spellings_give_the_same_predictions(predict):
    usual = predict(NEW)
    assert predict(NEW.assign(owed=NEW.owed.map("${:.2f}".format))) == usual
    assert predict(NEW, "--encoding cp1251", encoding="cp1251") == usual
    short = NEW.assign(day=[f"{d.month}/{d.day}/{d:%y}" for d in pd.to_datetime(NEW.day)])
    assert predict(short, "--dates month_first") == usual
    status, _, err = predict(short)
    assert status == 2
    assert "column 'day' has a date with a two-digit year" in err


@pytest.mark.parametrize(
    ("column", "change", "cause"),
    [
        ("wait", "{} s".format, "has a new unit"),
        ("owed", "{} USD".format, "has a new unit"),
        ("wait", lambda cell: "", "is blank"),
        ("wait", "<{}".format, "has words in place of numbers"),
        ("wait", lambda cell: cell * 1000, "has numbers of a size"),
        ("wait", "{}%".format, "has numbers of a size"),
        ("day", lambda cell: cell.replace("-", ""), "has numbers of a size"),
        ("day", lambda cell: cell[:7], "has words in place of numbers"),
        ("smokes", lambda cell: cell[0].upper(), "has values that training hardly had"),
        ("smokes", lambda cell: int(cell == "yes"), "has numbers in place of words"),
        ("city", lambda cell: cell.encode("cp1251").decode("cp1252"), "--encoding"),
        ("note", lambda cell: cell.encode("cp1251").decode("cp1252"), "--encoding"),
    ],
)
def test_a_change_in_most_rows_is_refused(predict, column, change, cause):
    changed = NEW.assign(**{column: NEW[column].map(change)})
    status, out, err = predict(changed)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert f"column {column!r}" in err
    assert cause in err
    assert predict(changed, f"--accept {column}")[::2] == (0, "")


def test_one_new_value_or_a_running_id_may_be_honest_and_gets_only_a_warning(predict):
    for column, cells in (("city", "Paris"), ("wait", 10**6 + NEW.index)):
        status, _, err = predict(NEW.assign(**{column: cells}))
        assert status == 0
        assert f"column {column!r} has" in err


def test_a_copied_column_is_not_garbled_in_silence(predict):
    rows, accepted = NEW.assign(name="Иванов"), "--keep name --accept city,note"
    assert "column 'name' looks garbled" in predict(rows, accepted, encoding="cp1251")[2]
    _, out, err = predict(rows, "--keep name --encoding cp1251", encoding="cp1251")
    assert (out.count("Иванов"), err) == (40, "")


def test_a_change_in_few_rows_gets_a_warning(predict):
    rows = made_up(400, 2)
    rows["wait"] = rows.wait.astype(str).mask(rows.index == 5, "12 min")
    rows["smokes"] = rows.smokes.mask(rows.index >= 220, rows.smokes.str[0])
    status, out, err = predict(rows)
    assert (status, out.count("\n")) == (0, 401)
    assert "'wait' has a new unit beside its numbers in 1 of 400 rows, from line 7" in err
    assert "'smokes' has values that training hardly had in 180 of 400 rows" in err


@pytest.mark.parametrize("caption", ["Total", "Yhteensä", ""])
def test_a_row_of_totals_is_pointed_out(predict, tmp_path, caption):
    totals = pd.DataFrame([{"id": caption, "wait": NEW.wait.sum(), "owed": NEW.owed.sum()}])
    assert "line 42 seems to hold totals" in predict(pd.concat([NEW, totals]))[2]
    with pytest.raises(dpshift.DpshiftError, match="line 42 holds totals"):
        dpshift.load_dataset(tmp_path / "new.csv", label="owed", task="regression")


@pytest.mark.parametrize("command", ["fit", "train --model logistic"])
def test_a_changed_test_file_is_refused_before_anything_is_spent(folder, tmp_path, command):
    NEW.assign(smokes=NEW.smokes.str[0]).to_csv(tmp_path / "test.csv", index=False)
    files = f"{folder}/train.csv --test {tmp_path}/test.csv --out {tmp_path}/model"
    status, _, err = run(f"{command} {files} {LABEL}")
    assert (status, list(tmp_path.glob("model*"))) == (2, [])
    assert "test.csv: column 'smokes' has values that training hardly had" in err


@pytest.mark.parametrize("model", ["train --buckets 64 --epochs 2"], indirect=True)
def test_a_released_model_s_guarantee_pays_for_its_profile(model, tmp_path):
    released = dpshift.load_model(model)
    training, fee = released.account.guarantee, released.profile_budget
    assert 4.9 < released.guarantee.epsilon == training.epsilon + fee.epsilon <= 5
    assert released.guarantee.delta == pytest.approx(1e-5)
    assert released.statement.startswith(f"Guarantee: {released.guarantee}")
    unfilled = released.input_spec.table.profile.shares[-2:, profile.SIZES][:, 15:30]
    paid = 7**0.5 / (2000 * gaussian_mu(fee.epsilon, fee.delta))
    assert released.input_spec.table.profile.stddev == pytest.approx(paid)
    assert (0.6 * unfilled).std() == pytest.approx(paid, rel=0.4)

    NEW.assign(wait="").to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(dpshift.DpshiftError, match="'wait' is blank"):
        released.predict(tmp_path / "new.csv")
    assert len(released.predict(tmp_path / "new.csv", accept=["wait"])) == 40

    with zipfile.ZipFile(model) as old, zipfile.ZipFile(tmp_path / "edited", "w") as new:
        header = json.loads(old.read("header.json"))
        header["guarantee"]["epsilon"] = training.epsilon
        new.writestr("header.json", json.dumps(header))
    with pytest.raises(dpshift.DpshiftError, match="not the sum of its parts"):
        dpshift.load_model(tmp_path / "edited")


def test_a_table_too_small_for_a_profile_says_so_and_still_names_the_obvious(tmp_path):
    made_up(60, 0).to_csv(tmp_path / "train.csv", index=False)
    _, out, _ = run(f"fit {tmp_path}/train.csv {LABEL} --out {tmp_path}/model")
    assert "predict may miss" in out
    NEW.assign(wait="", owed=NEW.owed.map("{} kg".format)).to_csv(tmp_path / "new.csv")
    _, _, err = run(f"predict {tmp_path}/model {tmp_path}/new.csv")
    assert "'wait' is blank" in err
    assert "'owed' has a new unit" in err


def test_a_study_reads_one_unit_as_numbers_and_several_as_categories():
    def width(cells):
        table = pd.DataFrame({"a": cells * 20, "y": ["no", "yes"] * 30})
        return dpshift.load_dataset(table, label="y").train.x.shape[1]

    assert (width(["1.5 kg", "2 kg", "9 kg"]), width(["3 months", "6 months", "1 year"])) == (1, 3)


RUSSIAN = {"no": "нет", "yes": "да", "cellular": "сотовый", "unknown": "неизвестно"}
REAL = {
    "bank": ("deposit", "no,yes"),
    "telco": ("Churn", "No,Yes"),
    "pima": ("diabetes", "0,1"),
    "german": ("risk", "1,2"),
    "taxis": ("color", "yellow,green"),
    "caravan": ("Purchase", "No,Yes"),
}


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        (
            "bank",
            {
                "unit_beside_number": (2, "'duration' has a new unit"),
                "blank_column": (2, "'duration' is blank"),
                "recoded_yes_no": (2, "'housing' has values that training hardly had"),
                "cp1251": (2, "--encoding"),
            },
        ),
        (
            "telco",
            {
                "rows_above_header": (2, "line 1 looks like a row"),
                "totals_row": (0, "line 7 seems to hold totals"),
            },
        ),
        *((name, {}) for name in ("pima", "german", "taxis", "caravan")),
    ],
)
def test_real_tables(shared_data, tmp_path, name, cases):
    table = pd.read_csv(shared_data / f"tables/{name}.csv.gz", dtype=str, keep_default_na=False)
    table, (label, classes) = table.sample(frac=1, random_state=0), REAL[name]
    table[200:].to_csv(tmp_path / "train.csv", index=False)
    flags = f"--label {label} --classes {classes} --epsilon 1 --seed 0 --out {tmp_path}/model"
    assert run(f"fit {tmp_path}/train.csv {flags}")[0] == 0
    for rows in (table[:200], table[:1], table[1:9], table[9:39]):
        rows.to_csv(tmp_path / "new.csv", index=False)
        assert run(f"predict {tmp_path}/model {tmp_path}/new.csv")[::2] == (0, "")
    for case, (expected, message) in cases.items():
        if case == "cp1251":
            russian = table.replace(RUSSIAN).assign(deposit=table.deposit)
            russian.to_csv(tmp_path / "train.csv", index=False)
            run(f"fit {tmp_path}/train.csv {flags} --overwrite")
        path = shared_data.parent / f"cases/{name}_{case}.csv"
        status, _, err = run(f"predict {tmp_path}/model {path}")
        assert status == expected
        assert message in err
