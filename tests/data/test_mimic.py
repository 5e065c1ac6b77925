import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from dpshift import DpshiftError, load_dataset
from dpshift.data.benchmarks import mimic

STAY = {"INTIME": "2150-03-01 12:00:00", "OUTTIME": "2150-03-04 12:00:00", "DBSOURCE": "carevue"}
NOTE = {
    "CHARTDATE": "2150-03-01",
    "CHARTTIME": "2150-03-01 13:00:00",
    "CATEGORY": "Physician ",
    "DESCRIPTION": "Report",
    "ISERROR": "",
}
PERSON = {"GENDER": "F", "DOB": "2100-01-01 00:00:00", "EXPIRE_FLAG": 1}
VISIT = {"HOSPITAL_EXPIRE_FLAG": 0, "ETHNICITY": "WHITE - RUSSIAN", "INSURANCE": "Private"}
VISIT |= {"DEATHTIME": ""}


def write(folder, cases, notes, end=".csv.gz", rename=str):
    """Case i is admission i, with what differs from the usual one."""
    rows = [
        {"ROW_ID": i, "SUBJECT_ID": i, "HADM_ID": i} | PERSON | VISIT | STAY | case
        for i, case in enumerate(cases)
    ]
    table, ids = pd.DataFrame(rows), ["ROW_ID", "SUBJECT_ID"]
    tables = {
        "PATIENTS": table[[*ids, *PERSON]].drop_duplicates("SUBJECT_ID"),
        "ADMISSIONS": table[[*ids, "HADM_ID", *VISIT]],
        "ICUSTAYS": table[[*ids, "HADM_ID", *STAY]],
        "NOTEEVENTS": pd.DataFrame(
            [NOTE | note for note in notes], columns=[*ids, "HADM_ID", *NOTE, "TEXT"]
        ),
    }
    for name, rows in tables.items():
        rows.rename(columns=rename).to_csv(folder / f"{name}{end}", index=False)


def hospital(folder):
    rng, cases, notes = np.random.default_rng(0), [], []
    for i in range(600):
        died = rng.random() < 0.4
        ethnicity, insurance = (
            rng.choice(["ASIAN", "BLACK/HAITIAN", "UNKNOWN"]),
            rng.choice(["Medicare", "Self Pay"]),
        )
        cases.append(
            {
                "SUBJECT_ID": i // 2,
                "GENDER": "FM"[i // 2 % 2],
                "HOSPITAL_EXPIRE_FLAG": int(died),
                "ETHNICITY": ethnicity,
                "INSURANCE": insurance,
            }
        )
        notes.append({"HADM_ID": i, "TEXT": f'Pt is "{"worse" if died else "better"}",\n\nword{i}'})
    write(folder, cases, notes)


@pytest.mark.parametrize(("end", "rename"), [(".csv.gz", str), (".csv", str.lower)])
def test_the_cohort(tmp_path, end, rename):
    cases = {
        "usual": {},
        "over89": {"DOB": "1850-03-01 00:00:00"},
        "just18": {"DOB": "2132-03-01 00:00:00"},
        "child": {"DOB": "2132-03-02 00:00:00"},
        "short": {"OUTTIME": "2150-03-03 12:00:00"},
        "unfinished": {"OUTTIME": ""},
        "expired": {"HOSPITAL_EXPIRE_FLAG": 1, "DEATHTIME": "2150-03-03 11:00:00"},
    }
    others = {
        "last": {"CHARTTIME": "2150-03-03 12:00:00"},
        "dated": {"CHARTTIME": "", "CHARTDATE": "2150-03-02", "CATEGORY": "ECG"},
        "[**Name 12**]": {},
        "late": {"CHARTTIME": "2150-03-03 12:00:01"},
        "early": {"CHARTTIME": "2150-03-01 11:59:00"},
        "maybe_late": {"CHARTTIME": "", "CHARTDATE": "2150-03-03"},
        "summary": {"CATEGORY": "Discharge summary", "CHARTTIME": ""},
        "leaving": {"DESCRIPTION": "Discharge Note"},
        "wrong": {"ISERROR": "1"},
        "outpatient": {"HADM_ID": ""},
    }
    notes = [{"HADM_ID": i, "TEXT": name} for i, name in enumerate(cases)]
    notes += [{"HADM_ID": 0, "TEXT": text} | note for text, note in others.items()]
    write(tmp_path, [*cases.values(), {}], notes, end, rename)
    cohort = mimic.cohort(tmp_path).columns
    assert [text.split() for text in cohort["notes"]] == [
        ["dated", "last", "usual"],
        ["over89"],
        ["just18"],
    ]
    assert (set(cohort["outcome"]), set(cohort["ethnicity"])) == ({"survived"}, {"white"})


def test_no_patient_is_in_two_splits_and_only_training_words_are_features(tmp_path):
    hospital(tmp_path)
    data = load_dataset("mimic3", tmp_path)
    people = [set(split.units) for split in (data.train, data.validation, data.test)]
    assert sum(map(len, people)) == len(set.union(*people)) == 300
    assert data.train.x.shape[1] == len(data.train) + len(["pt", "is", "worse", "better"])
    assert load_dataset("mimic3", tmp_path, vocabulary=4).train.x.shape[1] == 4


def test_the_preset_gives_auc_by_sex_ethnicity_and_insurance(tmp_path, run_preset):
    hospital(tmp_path)
    results, page = run_preset("mimic3", tmp_path, erm__learning_rate="1e-12,0.1")
    groups = results.selected.query("split == 'test' and metric == 'group_auc' and method == 'erm'")
    assert groups.group.str.partition(":")[0].value_counts().to_dict() == {
        "ethnicity": 3,
        "sex": 2,
        "insurance": 2,
    }
    assert groups.value.min() > 0.95
    assert "one person has up to 2 training rows" in page
    assert "unit: all rows of one subject_id" in page


def test_the_notes_table_streams(tmp_path):
    notes = [{"HADM_ID": i, "TEXT": ("word " * 100 + "\n") * 20} for i in range(3000)]
    write(tmp_path, [{}], notes, ".csv")
    tracemalloc.start()
    mimic.cohort(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "NOTEEVENTS.csv").stat().st_size / 20


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("NOTEEVENTS.csv.gz", lambda raw: raw[:-20], "damaged"),
        ("NOTEEVENTS.csv", lambda raw: raw[:-4], "damaged"),
        ("NOTEEVENTS.csv", lambda raw: raw.splitlines()[0], "demo has no notes"),
        ("ICUSTAYS.csv", lambda raw: raw.splitlines()[0], "no adult's stay"),
        ("ICUSTAYS.csv", lambda raw: raw[:-12], "line 2 has 5 cells"),
        ("ICUSTAYS.csv", lambda raw: raw.replace(b"2150-03-01", b"3/1/50"), "not a time"),
        (
            "ADMISSIONS.csv",
            lambda raw: raw.replace(b"INSURANCE", b"PAYER"),
            "no column 'insurance'",
        ),
        ("PATIENTS.csv", lambda raw: raw.splitlines()[0], "lacks the row"),
    ],
)
def test_a_bad_table_is_named(tmp_path, name, damage, message):
    write(tmp_path, [{}], [{"HADM_ID": 0, "TEXT": "two\nlines"}], name[name.index(".") :])
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(DpshiftError, match=f"{name}.*{message}"):
        load_dataset("mimic3", tmp_path)


def test_the_open_demo_s_tables(shared_data, tmp_path):
    demo = shared_data / "mimic3_demo"
    with pytest.raises(DpshiftError, match="demo has no notes"):
        load_dataset("mimic3", demo)
    stays, visits, people = (
        pd.read_csv(shutil.copy(demo / f"{name}.csv", tmp_path)).drop(columns="row_id")
        for name in ("ICUSTAYS", "ADMISSIONS", "PATIENTS")
    )
    stays = stays.merge(visits).merge(people)
    notes = {name.lower(): value for name, value in NOTE.items()} | {"charttime": stays.intime}
    notes |= {"hadm_id": stays.hadm_id, "text": "stay" + stays.icustay_id.astype(str)}
    pd.DataFrame(notes).to_csv(tmp_path / "NOTEEVENTS.csv", index=False)

    start, born, death = (
        stays[name].to_numpy(object, na_value=None).astype("datetime64[s]")
        for name in ("intime", "dob", "deathtime")
    )
    day = np.timedelta64(1, "D")
    is_long = (stays.los > 2) & ((start - born) / day > 18 * 365.25)
    wanted = stays[is_long & ~((death - start) / day <= 2)]
    assert (is_long.sum(), len(wanted)) == (72, 71)  # one died within the notes' 48 hours
    cohort = mimic.cohort(tmp_path).columns
    found = zip(cohort["notes"], cohort["outcome"] == "died", cohort["sex"], strict=True)
    assert {(int(text[4:]), died, sex) for text, died, sex in found} == set(
        wanted[["icustay_id", "hospital_expire_flag", "gender"]].itertuples(index=False, name=None)
    )
    data = load_dataset("mimic3", tmp_path)
    splits = (data.train, data.validation, data.test)
    assert sum(len(set(split.units)) for split in splits) == wanted.subject_id.nunique()
