import io

import numpy as np
import pandas as pd
import pytest

from dpshift import DpshiftError, load_dataset
from dpshift.data.benchmarks import poverty
from dpshift.data.lazy import LazyRows


def made_up(rows=250):
    countries = [country for fold in poverty.FOLDS.values() for country in fold]
    wealth = np.random.default_rng(0).normal(size=rows)
    return pd.DataFrame(
        {
            "country": np.resize(countries, rows),
            "wealthpooled": wealth,
            "urban": wealth + np.arange(rows) % 2 > 0.5,
        }
    )


def write(root, table):
    """Every image holds its row's wealth, plus the band's number."""
    folder = root / "poverty_v1.1"
    (folder / "images").mkdir(parents=True)
    table.to_csv(folder / "dhs_metadata.csv", index=False)
    for row, wealth in enumerate(table.wealthpooled):
        x = np.ones((8, 4, 4), np.float32) * np.float32(wealth + np.arange(8))[:, None, None]
        np.savez(file := io.BytesIO(), x=x)
        (folder / f"images/landsat_poverty_img_{row}.npz").write_bytes(file.getvalue())
    return folder


def test_the_real_metadata_gives_the_official_folds(tmp_path, shared_data, monkeypatch):
    table = pd.read_csv(shared_data / "povertymap/published_predictions.csv.gz").iloc[:, :6]
    table.rename(columns={"label": "wealthpooled"}).to_csv(tmp_path / "dhs_metadata.csv")
    # The next test ties images to rows, so this one need not write 19,669 files.
    blank = LazyRows(None, np.arange(len(table)), (1, 1, 8), np.dtype("float32"))
    monkeypatch.setattr(poverty, "_images", lambda *_: blank)
    sizes = {
        "A": (9797, 3963),
        "B": (9820, 3909),
        "C": (9800, 3940),
        "D": (9812, 3929),
        "E": (9778, 3928),
    }
    for fold, (train, abroad) in sizes.items():
        data = load_dataset("povertymap", tmp_path, fold=fold)
        splits = (data.train, data.validation, data.test, data.shifted[0].load())
        assert [len(split) for split in splits] == [train, 1000, 1000, abroad]
        assert (
            len(set(np.concatenate([split.x.numbers for split in splits]))) == train + 2000 + abroad
        )
        tested = table.iloc[splits[-1].x.numbers]
        assert set(tested.country) == set(poverty.FOLDS[fold])
        np.testing.assert_array_equal(splits[-1].groups, tested.urban)


@pytest.mark.parametrize("urban", [bool, int, float])
def test_each_row_gets_its_own_image_with_bands_last(tmp_path, urban):
    write(tmp_path, made_up().astype({"urban": urban}))
    test = load_dataset("povertymap", tmp_path, image_size=2).test
    assert test.x.shape[1:] == (2, 2, 8)
    np.testing.assert_allclose(test.x[:][:, 0, 0], test.y[:, None] + np.arange(8), atol=1e-5)
    assert set(test.groups) == {0, 1}


def test_the_preset_regresses_on_five_folds(tmp_path, run_preset, small_models):
    write(tmp_path, made_up())
    results, page = run_preset(
        "povertymap", tmp_path, data__train_examples=16, methods="sl", train__patience=0
    )
    abroad = results.table.query("shift == 'other countries' and method == 'sl'")
    by_group = abroad.query("metric == 'group_pearson_r'").groupby("scenario").value.min()
    assert list(by_group.index) == [f"fold {fold}" for fold in "ABCDE"]
    assert by_group.notna().all()
    assert abroad.query("metric == 'worst_group_pearson_r'").value.tolist() == by_group.tolist()
    assert "Test Pearson r" in page
    assert f"<td>{by_group.mean():.3f}</td>" in page


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            "images/landsat_poverty_img_7.npz",
            lambda p: p.write_bytes(p.read_bytes()[:300]),
            "damaged",
        ),
        ("images/landsat_poverty_img_7.npz", lambda p: np.savez(p, x=np.ones((3, 4, 4))), "shape"),
        ("images/landsat_poverty_img_7.npz", lambda p: np.savez(p, x=np.array([{}])), "run code"),
        ("images/landsat_poverty_img_7.npz", lambda p: p.unlink(), "unpack the whole"),
        ("dhs_metadata.csv", lambda p: made_up()[:-1].to_csv(p), "fewer rows"),
        (
            "dhs_metadata.csv",
            lambda p: made_up().drop(columns="urban").to_csv(p),
            "no column 'urban'",
        ),
        ("dhs_metadata.csv", lambda p: made_up().replace("mali", "peru").to_csv(p), "'peru'"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, damage, message):
    damage(write(tmp_path, made_up()) / name)
    with pytest.raises(DpshiftError, match=f"{name}.*{message}"):
        load_dataset("povertymap", tmp_path)
