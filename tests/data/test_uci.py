import numpy as np
import pytest

from dpshift import DpshiftError, load_dataset
from dpshift.data.benchmarks import uci


def test_real_adult_has_its_official_split(shared_data):
    adult = uci.adult_features(shared_data)
    assert (adult.train.x.shape, adult.test.x.shape) == ((32_561, 108), (16_281, 108))
    assert (adult.train.y.sum(), adult.test.y.sum()) == (7841, 3846)
    np.testing.assert_array_equal(adult.test.x[:, 6:].sum(axis=1), 8)


def test_no_patient_is_on_both_sides_and_no_column_gives_the_label_away(tmp_path):
    numbers = list(uci._DIABETES_BOUNDS)
    lines = [",".join(["encounter_id,patient_nbr,diag_1,diag_2,diag_3,readmitted", *numbers])]
    for stay in range(120):
        # Every number is the patient's, so a row shows whose it is.
        patient, label = str(stay % 40), ("<30", ">30", "NO")[stay // 40]
        lines.append(
            ",".join([str(stay), patient, "250.8,V57,?", label, *[patient] * len(numbers)])
        )
    (tmp_path / "diabetic_data.csv").write_text("\n".join(lines))
    data = uci.diabetes_features(tmp_path, np.random.default_rng(0))
    train, test = (set(map(tuple, split.x)) for split in (data.train, data.test))
    assert (len(train), len(test), len(train & test)) == (30, 10, 0)
    assert (len(data.test), data.test.y.sum()) == (30, 10)


def test_no_test_sentence_is_repeated_or_trained_on(tmp_path):
    for site, form in (
        ("amazon_cells", "word{} ok"),
        ("imdb", '"Word{}\x85ok'),
        ("yelp", "WORD{} ok!"),
    ):
        text = "".join(f"{form.format(i)}\t{i % 2}\n" for i in range(40))
        (tmp_path / f"{site}_labelled.txt").write_text(text, encoding="utf-8")
    data = uci.sentiment_features(tmp_path, np.random.default_rng(0))
    assert (len(data.train), len(data.test)) == (90, 10)
    assert (data.test.x @ data.train.x.T).max() == 1  # they share "ok" alone


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "has no adult.data"),
        ("<html>\n", "adult.data: line 1 has 1 cells for 15 columns"),
        ("x, " * 14 + ">50K\n", "adult.data is damaged"),
    ],
)
def test_a_missing_or_wrong_file_is_named(text, message, tmp_path):
    if text:
        (tmp_path / "adult.data").write_text(text)
        (tmp_path / "adult.test").write_text(text)
    with pytest.raises(DpshiftError, match=message):
        uci.adult_features(tmp_path)


@pytest.mark.parametrize(
    ("name", "home_rows", "domains"),
    [
        ("adult", 33_906, ["government", "self-employed"]),
        ("diabetes130", 55_850, ["referral", "transfer"]),
        ("sentiment", 1000, ["imdb", "yelp"]),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_presets_read_the_real_files(shared_data, name, home_rows, domains):
    data = load_dataset(name, shared_data)
    assert len(data.train) + len(data.validation) + len(data.test) == home_rows
    assert [test.name for test in data.shifted] == domains
    if name == "diabetes130":
        for unseen in (data.validation, data.test, *(test.load() for test in data.shifted)):
            assert not np.isin(unseen.units, data.train.units).any()
    if name == "sentiment":
        assert [np.bincount(test.load().y).tolist() for test in data.shifted] == [[500, 500]] * 2
