import gzip

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dpshift import DpshiftError, load_dataset, run_study
from dpshift.studies import plan

COUNTS = {0: (60, 22, 21, 45), 1: (12, 12, 6, 6), 2: (15, 15, 7, 7)}
HEADER = "img_id,img_filename,y,split,place,place_filename"


def write(root, counts=COUNTS, name="waterbird_complete95_forest2water2"):
    """Red shows the place plainly, and green the bird faintly."""
    folder, lines, rng = root / name, [HEADER], np.random.default_rng(0)
    (folder / "001.Albatross").mkdir(parents=True)
    for split, sizes in counts.items():
        for group in np.repeat(range(4), sizes):
            y, place = divmod(group, 2)
            file = f"001.Albatross/{len(lines)}.jpg"
            colour = (50 + 150 * place, 100 + 10 * y + rng.integers(30), 0)
            image = Image.new("RGB", (20 + len(lines) % 7, 18), colour)
            image.convert("L" if len(lines) == 2 else "RGB").save(folder / file)
            lines.append(f"{len(lines)},{file},{y},{split},{place},/o/ocean/1.jpg")
    (folder / "metadata.csv").write_text("\n".join(lines) + "\n")
    return folder


@pytest.mark.parametrize("name", ["waterbird_complete95_forest2water2", "waterbirds_v1.0"])
def test_the_official_splits_and_groups(tmp_path, name):
    write(tmp_path, name=name)
    data = load_dataset("waterbirds", tmp_path)
    for split, sizes in zip((data.train, data.validation, data.test), COUNTS.values(), strict=True):
        assert tuple(np.bincount(split.groups)) == sizes
    assert data.group_names[2] == "waterbird on land"
    assert data.test.x.shape[1:] == (224, 224, 3)
    np.testing.assert_array_equal(data.test.x[:][:, 100, 100, 0] > 125, data.test.groups % 2)


def test_the_preset_skews_training_and_equalises_the_test(tmp_path, run_preset):
    write(tmp_path)
    results, page = run_preset(
        "waterbirds", tmp_path, data__image_size=4, train__epochs=10, erm__learning_rate=0.1
    )
    erm = results.table.query("method == 'erm'")
    groups = erm.query("metric == 'group_accuracy'")
    on_land = groups.query("split == 'train' and group == 'waterbird on land'")["count"]
    assert (on_land / 40).tolist() == [0.5, 0.4, 0.3, 0.2, 0.1, 0.05]
    assert set(erm.query("split == 'train' and metric == 'accuracy'")["count"]) == {80}
    assert set(groups.query("split == 'test'")["count"]) == {7}
    assert erm.query("severity == 5 and metric == 'worst_group_accuracy'").value.item() < 0.3
    assert "Worst group" in page


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: (f / "001.Albatross/3.jpg").write_bytes(b"<html>"),
            r"3\.jpg cannot be read.*replace it",
        ),
        (
            lambda f: (p := f / "001.Albatross/3.jpg").write_bytes(p.read_bytes()[:-30]),
            r"3\.jpg cannot be read",
        ),
        (lambda f: (f / "001.Albatross/3.jpg").unlink(), r"line 4.*3\.jpg; restore"),
        (
            lambda f: (p := f / "metadata.csv").write_text(
                p.read_text().replace("place,", "where,")
            ),
            r"metadata\.csv.*no column 'place'",
        ),
        (
            lambda f: (p := f / "metadata.csv").write_text(p.read_text()[:-25]),
            r"metadata\.csv: line 229 has 2 cells",
        ),
    ],
)
def test_bad_files_are_named(tmp_path, damage, message):
    damage(write(tmp_path))
    with pytest.raises(DpshiftError, match=message):
        load_dataset("waterbirds", tmp_path, image_size=4)


def test_a_wrong_folder_level_names_the_right_one(tmp_path):
    folder = write(tmp_path / "downloads")
    for wrong in (tmp_path, folder / "001.Albatross"):
        with pytest.raises(DpshiftError, match=f"set data_dir to {folder}$"):
            load_dataset("waterbirds", wrong)


def test_an_empty_group_is_named(tmp_path):
    write(tmp_path, COUNTS | {2: (5, 5, 0, 5)})
    data = {"name": "waterbirds", "dir": tmp_path, "image_size": 4}
    with pytest.raises(
        DpshiftError, match=r"metadata\.csv has no test row in the group 'waterbird on land'; add"
    ):
        run_study({"study": "subpopulation", "data": data})


def test_the_whole_metadata_table(shared_data, tmp_path):
    """Its images are not at hand, so each is a stand-in whose shade is its group."""
    path = tmp_path / "metadata.csv"
    path.write_bytes(gzip.decompress((shared_data / "waterbirds/metadata.csv.gz").read_bytes()))
    for group in range(4):
        Image.new("RGB", (1, 1), (group,) * 3).save(tmp_path / f"{group}.bmp")
    for row in pd.read_csv(path).itertuples():
        (image := tmp_path / row.img_filename).parent.mkdir(exist_ok=True)
        image.hardlink_to(tmp_path / f"{2 * row.y + row.place}.bmp")
    data = load_dataset("waterbirds", tmp_path, image_size=1)
    splits = (data.train, data.validation, data.test)
    assert [np.bincount(split.groups).tolist() for split in splits] == [
        [3525, 186, 54, 1030],
        [452, 452, 147, 148],
        [2255, 2255, 642, 642],
    ]
    assert all((split.x[:][:, 0, 0, 0] == split.groups).all() for split in splits)
    settings = {"study": "subpopulation", "shift.kind": "resampled", "methods": "erm"}
    worst = plan.prepare(settings, None, data).runs[-1].source.scenario.dataset
    assert np.bincount(worst.train.groups).tolist() == [342, 18, 5, 95]
    assert np.bincount(worst.test.groups).tolist() == [642] * 4
