import numpy as np
import pytest

from dpshift import DpshiftError, load_dataset
from dpshift.data.benchmarks import imdb_edited

CLONE = "counterfactually-augmented-data/sentiment/{}/{}.tsv"
PARTS = {"train": range(30), "dev": range(30, 40), "test": range(40, 50)}


def review(number, is_edit):
    label = ("Negative", "Positive")[(number + is_edit) % 2]
    return f'{label}\t"""film{number}"" film{number} film{number} was {label}"'


def write(folder, place=CLONE, parts=PARTS):
    for part, numbers in parts.items():
        for kind, order in (("orig", numbers), ("new", [*numbers[3:], *numbers[:3]])):
            path = folder / place.format(kind, part)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(
                "\n".join(["Sentiment\tText", *(review(n, kind == "new") for n in order)])
            )
    return folder


@pytest.fixture
def films(monkeypatch):
    """Makes each row's one input the number of its film."""

    def encode(joined, *_, **__):
        numbers = [text.split('"')[1].removeprefix("film") for text in joined.cells("text")]
        return np.array(numbers, np.float32)[:, None], ""

    monkeypatch.setattr("dpshift.data.preprocessing.encode", encode)


@pytest.mark.parametrize("place", [CLONE, "imdb_edited/{}_{}.tsv", "{}/{}.tsv"])
def test_each_test_review_has_its_edit_at_its_position_and_is_not_trained_on(
    tmp_path, films, place
):
    parts = PARTS | {"dev": [*PARTS["dev"], *range(10)]}  # ten were posted twice
    data = load_dataset("imdb_edited", write(tmp_path, place, parts))
    (edited,) = (test.load() for test in data.shifted)
    np.testing.assert_array_equal(edited.x, data.test.x)
    np.testing.assert_array_equal(edited.y, 1 - data.test.y)
    splits = (data.train, data.validation, data.test)
    assert sorted(np.concatenate([split.x[:, 0] for split in splits])) == list(range(50))
    for split in splits:
        np.testing.assert_array_equal(split.y, split.x[:, 0] % 2)


def test_the_seed_and_the_share_choose_the_test_reviews(tmp_path, films):
    one, two = (
        load_dataset("imdb_edited", write(tmp_path), test_fraction=0.2, seed=seed).test.x
        for seed in (0, 1)
    )
    assert len(one) == len(two) == 10
    assert (one != two).any()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "has 10 reviews, but .*new/dev.tsv has 9 edits"),
        ([review(32, False)], "orig/dev.tsv: line 4, .* has no edit of its own"),
        ([review(99, True)], "has no edit of its own"),
    ],
)
def test_files_that_do_not_pair_up_are_refused(tmp_path, lines, message):
    path = write(tmp_path) / CLONE.format("new", "dev")
    path.write_text("\n".join([*path.read_text().splitlines()[:-1], *lines]))
    with pytest.raises(DpshiftError, match=message):
        load_dataset("imdb_edited", tmp_path)


def test_a_folder_one_level_too_deep_is_corrected(tmp_path):
    with pytest.raises(DpshiftError, match=r"set data_dir to \S*sentiment$"):
        imdb_edited.find((write(tmp_path) / CLONE.format("orig", "train")).parent)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_real_files_pair_up(shared_data):
    data = load_dataset("imdb_edited", shared_data, vocabulary=1000)
    edited = data.shifted[0].load()
    assert (len(data.train), len(data.validation), len(data.test)) == (1315, 147, 976)
    np.testing.assert_array_equal(edited.y, 1 - data.test.y)
    assert np.median((edited.x * data.test.x).sum(axis=1)) > 0.8  # most words are kept
