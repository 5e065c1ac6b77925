import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dpshift import DpshiftError, load_dataset, run_study, write_report

ROLES = {"label": "sick", "groups": "sex", "domain": "site", "train_domains": "north"}
QUICK = {
    "seeds": 0,
    "train.epochs": 10,
    "erm": {"learning_rate": 0.3, "batch_size": 32},
    "sl": {"learning_rate": 0.3, "batch_size": 32, "noise_multipliers": 3},
}


@pytest.fixture
def table():
    """In the south, a high dose means the opposite."""
    rng, n = np.random.default_rng(0), 600
    dose, site = (
        rng.normal(size=n).round(2),
        rng.choice(["north", "south", "<b>é"], n, p=[0.6, 0.2, 0.2]),
    )
    sick = np.where((dose > 0) != (site == "south"), "yes", "no")
    weight = np.where(rng.random(n) < 0.1, np.nan, rng.integers(50, 90, n))
    return pd.DataFrame(
        {
            "sick": sick,
            "dose": dose,
            "weight": weight,
            "sex": rng.choice(["f", "m"], n),
            "site": site,
        }
    )


def load(folder, table, **options):
    table.to_csv(folder / "t.csv", index=False)
    return load_dataset(folder / "t.csv", **ROLES | options)


def test_a_natural_shift_runs_to_a_page(tmp_path, table):
    table.replace("<b>é", "$<b>_^{é$").to_csv(tmp_path / "t.csv")
    data = ROLES | {"name": "t.csv", "dir": tmp_path}
    results = run_study({"study": "covariate", "data": data} | QUICK, tmp_path / "out")
    erm = results.table.query("method == 'erm' and split == 'test' and metric == 'accuracy'")
    scores = dict(zip(erm["shift"], erm.value, strict=True))
    assert min(scores["none"], scores["$<b>_^{é$"]) > 0.9 > 0.1 > scores["south"]
    page = write_report(tmp_path / "out").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert "south: sex: f" in page


@pytest.mark.parametrize(
    "save",
    [
        lambda t, path: t.to_parquet(path),
        lambda t, path: t.astype({"sex": "category"}).set_axis(t.index[::-1] ** 2).to_parquet(path),
        lambda t, path: t.to_csv(path, sep=";", decimal=",", encoding="cp1252"),
        lambda t, path: (
            t[t.columns[::-1]].rename(columns=str.upper).to_csv(path, sep="\t", encoding="utf-16")
        ),
        lambda t, path: t.to_csv(path, compression="gzip", na_rep="N/A"),
        lambda t, path: t.assign(
            sick=np.where(t.index % 2, t.sick.str.title() + ". ", t.sick)
        ).to_csv(path),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is read as")
def test_a_table_reads_alike_however_it_was_saved(tmp_path, table, save):
    save(table, tmp_path / "saved")
    assert (
        load_dataset(tmp_path / "saved", **ROLES).fingerprint()
        == load(tmp_path, table).fingerprint()
    )


def test_inputs_depend_on_no_held_out_row_and_leave_out_the_label_and_domain(tmp_path, table):
    data = load(tmp_path, table)
    plain = load(tmp_path, table, numeric="weight")
    assert plain.train.x.shape[1] == len(["dose", "f", "m", "weight", "no weight"])
    abroad = table.site != "north"
    other = load(
        tmp_path, table.assign(dose=table.dose + 100 * abroad, sex=table.sex.mask(abroad, "x"))
    )
    np.testing.assert_array_equal(other.train.x, data.train.x)


def test_integer_codes_can_be_learnt_in_any_order(tmp_path, table):
    ward = np.array([10, 20, 30, 40])[table.index % 4]
    table = table.assign(ward=ward, sick=np.isin(ward, [10, 30]))

    def accuracy(**options):
        data = load(tmp_path, table, **options)
        x, test = (np.c_[split.x, np.ones(len(split))] for split in (data.train, data.test))
        return np.mean(
            (test @ np.linalg.lstsq(x, data.train.y, rcond=None)[0] > 0.5) == data.test.y
        )

    assert accuracy() == 1
    assert accuracy(numeric="ward") < 0.8


@pytest.mark.parametrize(
    ("values", "inputs"),
    [
        ([1, 2, 3], 1 + 3),
        (["1", "2.0", "02", "3"], 1 + 3),
        ([1, 2, 3] * 5 + [None], 1 + 1 + 3),
        ([1, 2], 1),
        ([1, 2, 2.5], 1),
        (range(100), 1 + 100),
        (range(101), 1),
    ],
)
def test_only_a_few_whole_numbers_are_also_categories(values, inputs):
    table = pd.DataFrame({"code": list(values) * 20}).assign(y=lambda t: t.index % 2)
    splits = np.where(table.index < len(values) * 10, "train", "test")
    data = load_dataset(table.assign(split=splits), label="y", split="split", validation_fraction=0)
    assert data.train.x.shape[1] == inputs
    assert ("both standardised and as categories: code" in data.about) == (inputs > 1)


def test_a_code_that_training_lacks_keeps_its_score_and_changes_no_other_row(tmp_path, table):
    table = table[["sick", "site"]].assign(code=table.index % 3 * 2)
    data = load(tmp_path, table, groups=())
    other = load(
        tmp_path, table.assign(code=table.code.mask(table.site != "north", 3.5)), groups=()
    )
    np.testing.assert_array_equal(other.train.x, data.train.x)
    abroad = other.shifted[0].load().x
    assert (abroad[:, 0] > 0).all()
    assert not abroad[:, 1:].any()


def test_a_wide_table_of_counts_gains_a_bounded_number_of_inputs():
    columns = {f"pixel{i}": np.arange(400) % 40 for i in range(30)} | {"ward": np.arange(400) % 3}
    table = pd.DataFrame(columns).assign(y=np.arange(400) % 2)
    data = load_dataset(table, label="y", test_fraction=0.01, validation_fraction=0)
    assert data.train.x.shape[1] == 31 + 3 + 24 * 40


def test_a_numeric_column_may_have_many_words_but_needs_a_number(tmp_path, table):
    table = table.assign(dose=table.dose.astype(object).mask(table.index % 3 == 0, "none given"))
    assert "numbers: dose" not in load(tmp_path, table).about
    assert "numbers: dose" in load(tmp_path, table, numeric="dose").about
    with pytest.raises(DpshiftError, match=r"column 'sex', and no training row has a number"):
        load(tmp_path, table, numeric="sex")


def test_a_word_is_the_same_however_its_accents_are_stored(tmp_path, table):
    one, two = (
        load(tmp_path, table.assign(note=np.where(table.index % 2, word, "clichés")), text="note")
        for word in ("clichés", "cliche\u0301s")
    )
    assert one.fingerprint() == two.fingerprint()


def test_a_person_stays_in_one_split_across_domains(tmp_path, table):
    data = load(tmp_path, table.assign(person=table.index // 3), unit="person")
    train, validation, test = (set(s.units) for s in (data.train, data.validation, data.test))
    abroad = {person for shifted in data.shifted for person in shifted.load().units}
    assert abroad
    assert not train & validation
    assert not (train | validation) & (test | abroad)


def test_merged_classes_and_domains_and_crossed_groups(tmp_path, table):
    table["sick"] = table.sick.mask((table.sick == "no") & (table.index % 2 == 0), "never")
    data = load(
        tmp_path,
        table,
        classes=["well: no|never", "yes"],
        test_domains="away: south|<b>é",
        groups=["sick+sex"],
    )
    assert data.class_names == ("well", "yes")
    assert data.group_names[1] == "sick: well, sex: m"
    np.testing.assert_array_equal(data.test.groups // 2, data.test.y)
    assert [(t.name, len(t.load())) for t in data.shifted] == [("away", sum(table.site != "north"))]


def test_files_as_domains_a_test_file_and_a_split_column(tmp_path, table):
    for site in ("north", "south"):
        table[table.site == site].to_csv(tmp_path / f"{site}.csv")
    south = sum(table.site == "south")
    data = load_dataset("*.csv", tmp_path, label="sick", domain="file", test_domains="south")
    assert len(data.shifted[0].load()) == south
    assert (
        len(load_dataset("north.csv", tmp_path, label="sick", test_file="south.csv").test) == south
    )
    data = load(
        tmp_path,
        table.replace({"north": "Train", "south": "test", "<b>é": "val"}),
        domain="",
        train_domains=(),
        split="site",
    )
    assert (len(data.train), len(data.test)) == (sum(table.site == "north"), south)


def test_regression(tmp_path, table):
    table.assign(sick=1000 + 50 * table.dose).to_csv(tmp_path / "t.csv")
    data = ROLES | {"name": tmp_path / "t.csv", "task": "regression"}
    results = run_study(
        {"study": "subpopulation", "data": data}
        | QUICK
        | {"methods": "erm", "erm.learning_rate": 0.03}
    )
    worst = results.table.query("method == 'erm' and metric == 'worst_group_pearson_r'")
    assert worst.value.min() > 0.99
    with pytest.raises(DpshiftError, match="no classes"):
        run_study({"study": "label", "data": data})


def test_resampling_finds_which_attribute_goes_with_which_class(tmp_path, table):
    table["sex"] = np.where((table.sick == "yes") != (table.index % 3 == 0), "f", "m")
    table.to_csv(tmp_path / "t.csv")
    settings = {
        "data": {"name": tmp_path / "t.csv", "label": "sick", "groups": "sex"},
        "methods": "erm",
    }
    table = run_study(
        {"study": "subpopulation", "shift": {"kind": "resampled", "severities": 5}}
        | QUICK
        | settings
    ).table
    counts = table.query(
        "scenario == 'minority 5%' and split == 'train' and metric == 'group_accuracy'"
    ).set_index("group")["count"]
    assert counts["yes, sex: f"] == 19 * counts["yes, sex: m"]
    assert counts["no, sex: m"] == 19 * counts["no, sex: f"]


def test_a_column_of_image_files(tmp_path, table):
    (tmp_path / "scans").mkdir()
    for sick in ("no", "yes"):
        Image.new("L", (3, 2), len(sick)).save(tmp_path / f"scans/{sick}.png")
    data = load(tmp_path, table.assign(scan="scans\\" + table.sick + ".png"), images="scan")
    np.testing.assert_array_equal(data.test.x[:][:, 1, 2, 0], data.test.y + 2)


def test_cells_that_give_no_input_are_pointed_out(tmp_path, table):
    with pytest.warns(UserWarning, match="line 3 has 'ca. 2' in column 'dose', which is no number"):
        load(tmp_path, table.assign(dose=table.dose.astype(str).mask(table.index == 1, "ca. 2")))
    table.to_csv(tmp_path / "t.csv")
    table.assign(sex=table.sex + "x").to_csv(tmp_path / "test.csv")
    with pytest.warns(UserWarning, match="test.csv: line 2 .* 'sex', and most of that file's"):
        load_dataset("t.csv", tmp_path, label="sick", test_file="test.csv")


def test_an_id_among_the_inputs_is_pointed_out(tmp_path, table):
    with pytest.warns(UserWarning, match="'id' rises with every row"):
        load(tmp_path, table.assign(id=table.index))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.drop(columns="sex"), {}, "no column 'sex'.*add the column"),
        (lambda t: t, {"label": "ill"}, "no column 'ill'"),
        (
            lambda t: t.assign(sick=t.sick.mask(t.index == 5)),
            {},
            "line 7 .* class is unknown; fill",
        ),
        (
            lambda t: t.assign(sick=t.sick.mask(t.index == 5, "yse")),
            {},
            "line 7 has 'yse'.*correct",
        ),
        (lambda t: t, {"classes": ["no", "maybe"]}, "no row has 'maybe'; choose from no, yes"),
        (lambda t: t, {"label": "dose"}, "data.task=regression"),
        (lambda t: t, {"task": "regression"}, "line 2 .* not a number"),
        (lambda t: t, {"train_domains": "west"}, "no row has 'west'; choose from"),
        (lambda t: t, {"train_domains": ()}, "set data.train_domains"),
        (lambda t: t, {"test_domains": "north"}, "take it out of one"),
        (lambda t: t, {"groups": "dose"}, "change data.groups"),
        (lambda t: t, {"groups": "site"}, "take it out of data.groups"),
        (
            lambda t: t.assign(is_test=t.index // 500),
            {"split": "is_test"},
            "write train, validation or test",
        ),
        (lambda t: t, {"split": "sex"}, "write train, validation or test"),
        (lambda t: t, {"drop": ["dose", "weight", "sex"]}, "no column to learn from"),
        (
            lambda t: t.assign(s=np.resize(["train", "test"], 600), p=t.index // 2),
            {"split": "s", "unit": "p"},
            "in two splits",
        ),
    ],
)
def test_bad_input_names_the_file_and_the_fix(tmp_path, table, change, options, message):
    with pytest.raises(DpshiftError, match=rf"t\.csv.*{message}"):
        load(tmp_path, change(table), **options)


def test_a_truncated_parquet_file_is_named(tmp_path, table):
    (tmp_path / "t.parquet").write_bytes(table.to_parquet()[:-10])
    with pytest.raises(DpshiftError, match=r"t\.parquet is damaged"):
        load_dataset(tmp_path / "t.parquet", **ROLES)


def test_an_empty_group_is_refused_and_its_fix_works(tmp_path, table):
    table.loc[0, "sex"] = "x"
    table.to_csv(tmp_path / "t.csv")
    settings = QUICK | {
        "study": "covariate",
        "methods": "erm",
        "data": ROLES | {"name": tmp_path / "t.csv"},
    }
    with pytest.raises(
        DpshiftError, match=r"t\.csv: the group 'sex: x' has no rows.*min_group_rows"
    ):
        run_study(settings)
    assert "not scored: sex: x" in run_study(settings | {"data.min_group_rows": 2}).record["about"]


def test_every_file_of_a_test_pattern_is_a_test_file(tmp_path, table):
    for name, rows in (("train", table[:400]), ("test_1", table[400:450]), ("test_2", table[450:])):
        rows.to_csv(tmp_path / f"{name}.csv")
    data = load_dataset("*.csv", tmp_path, label="sick", test_file="test_*.csv")
    assert (len(data.train) + len(data.validation), len(data.test)) == (400, 200)


def test_excluded_rows_are_in_no_split_and_a_misspelt_value_is_pointed_out(tmp_path, table):
    with pytest.warns(UserWarning, match="no row has the 'male'"):
        data = load(tmp_path, table, exclude="sex: m|male", groups=())
    splits = (data.train, data.validation, data.test, *(test.load() for test in data.shifted))
    assert sum(map(len, splits)) == sum(table.sex == "f")


def test_resampling_refuses_shares_that_it_cannot_make(tmp_path, table):
    table.assign(sex=np.where((table.sick == "yes") != (table.index % 29 == 0), "f", "m")).to_csv(
        tmp_path / "t.csv"
    )
    data = {"name": tmp_path / "t.csv", "label": "sick", "groups": "sex", "test_fraction": 0.5}
    settings = {"shift.kind": "resampled", "train.validation_fraction": 0, "train.patience": 0}
    with pytest.raises(DpshiftError, match="too few training rows for a 5% minority"):
        run_study({"study": "subpopulation", "data": data} | settings)


def test_like_spellings_merge_with_a_warning_unless_both_are_listed(tmp_path, table):
    table["sick"] = np.resize(["a", "A", "b", "+", "-"], len(table))
    assert load(tmp_path, table, classes="a,A,b,+,-").class_names == ("a", "A", "b", "+", "-")
    with pytest.warns(UserWarning, match="line 3 has 'A'.*read as 'a'"):
        assert load(tmp_path, table, exclude="sick: -").class_names == ("+", "a", "b")


def test_a_domain_called_na_is_not_a_blank_one(tmp_path, table):
    data = load(tmp_path, table.replace({"north": "NA", "south": ""}), train_domains="NA")
    sizes = {test.name: len(test.load()) for test in data.shifted}
    assert sizes == {"missing": sum(table.site == "south"), "<b>é": sum(table.site == "<b>é")}


def test_a_dataframe_and_a_parquet_folder_read_like_the_file(tmp_path, table):
    table = table.replace("<b>é", "east").sort_values("site", kind="stable")
    table.to_parquet(tmp_path / "parts", partition_cols=["site"])
    expected = load(tmp_path, table).fingerprint()
    assert load_dataset(tmp_path / "parts", **ROLES).fingerprint() == expected
    assert load_dataset(table.convert_dtypes(), **ROLES).fingerprint() == expected
