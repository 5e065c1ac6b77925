import io

import numpy as np
import pytest
from PIL import Image

from dpshift import DpshiftError, load_dataset

SHADES = {"cat": 40, "NA": 200}


def write(root, *tops, count=10):
    for top in tops:
        for name, shade in SHADES.items():
            (root / top / name).mkdir(parents=True)
            for i in range(count):
                Image.new("RGB", (6, 4), (shade, i, 0)).save(root / top / name / f"{i}.PNG")


def test_classes_alone_are_split_at_random_and_litter_is_ignored(tmp_path):
    write(tmp_path, "")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    for litter in ("cat/.DS_Store", "cat/._0.PNG", "cat/Thumbs.db", "README.txt"):
        (tmp_path / litter).write_text("x")
    data = load_dataset(tmp_path)
    assert (len(data.train), len(data.validation), len(data.test)) == (14, 2, 4)
    assert data.train.x.shape[1:] == (4, 6, 3)
    assert [SHADES[data.class_names[y]] for y in data.train.y] == data.train.x[:][
        :, 0, 0, 0
    ].tolist()


def test_folders_beside_the_splits_are_shifted_sets(tmp_path):
    write(tmp_path, "Train", "val", "test", "night")
    data = load_dataset(tmp_path)
    assert (len(data.train), len(data.validation), len(data.test)) == (20, 20, 20)
    assert [(test.name, len(test.load())) for test in data.shifted] == [("night", 20)]


def test_domains(tmp_path):
    write(tmp_path, "art", "photo", "sketch")
    with pytest.raises(DpshiftError, match="train_domains to one or more of art, photo, sketch"):
        load_dataset(tmp_path)
    assert [test.name for test in load_dataset(tmp_path, train_domains="photo").shifted] == [
        "art",
        "sketch",
    ]


def test_images_read_as_a_viewer_shows_them(tmp_path):
    """Each is black on the left and light on the right."""
    upright = Image.fromarray(np.tile(np.repeat(np.uint8([0, 255]), 16), (32, 1)))
    exif = Image.Exif()
    exif[0x0112] = 6
    clear = Image.merge("RGBA", [Image.new("L", (32, 32))] * 3 + [upright.point(lambda v: 255 - v)])
    for split in ("train", "test"):
        write(tmp_path, split, count=0)
        for name in SHADES:
            folder = tmp_path / split / name
            upright.rotate(90).save(folder / "turned.jpg", exif=exif)
            upright.convert("CMYK").save(folder / "print.jpeg")
            upright.convert("P").resize((80, 64)).save(folder / "palette.gif")
            Image.fromarray(np.asarray(upright) * np.uint16(250) + 200).save(folder / "deep.tif")
            clear.save(folder / "clear.png")
    x = load_dataset(tmp_path, image_size=8).test.x[:]
    assert x.shape == (10, 8, 8, 3)
    assert x[:, :, :3].max() < 10 < 240 < x[:, :, 5:].min()


def load_with(root, save, name="a.tif"):
    for split in ("train", "test"):
        write(root, split, count=0)
        for label in SHADES:
            save(root / split / label / name)
    return load_dataset(root, validation_fraction=0).test.x[:]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_a_turned_image_keeps_its_whole_size(tmp_path, name):
    stored = np.zeros((16, 48), np.uint8)
    stored[:, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    x = load_with(tmp_path, lambda path: Image.fromarray(stored).save(path, exif=exif), name)
    assert x.shape[1:3] == (48, 16)
    assert x[:, :7].min() > 240 > 15 > x[:, 9:].max()


RAMP = np.linspace(0, 1, 64).reshape(8, 8)
PAGE = Image.fromarray(np.uint8(255 * RAMP))
PAGES = {"save_all": True, "append_images": [PAGE.rotate(90)]}


@pytest.mark.parametrize(
    ("pixels", "name", "options", "message"),
    [
        (np.int16(1400 * RAMP - 1000).view(np.uint16), "a.tif", {"tiffinfo": {339: 2}}, "negative"),
        (np.int8(200 * RAMP - 100).view(np.uint8), "a.tif", {"tiffinfo": {339: 2}}, "negative"),
        (np.int32(1e6 * RAMP), "a.tif", {}, "negative or beyond 16 bits"),
        (np.uint16(400 * RAMP), "a.png", {}, "nearly black"),
        (np.float32(RAMP), "a.tif", {}, "floats"),
        *(
            (np.asarray(PAGE), f"a.{kind}", PAGES, "several pages")
            for kind in ("tif", "gif", "png")
        ),
    ],
)
def test_an_image_that_would_be_misread_is_refused(tmp_path, pixels, name, options, message):
    with pytest.raises(DpshiftError, match=f"{name}.*{message}"):
        load_with(tmp_path, lambda path: Image.fromarray(pixels).save(path, **options), name)


def test_a_camera_s_preview_is_no_page(tmp_path):
    x = load_with(tmp_path, lambda path: PAGE.save(path, "MPO", quality=95, **PAGES), "a.jpg")
    np.testing.assert_allclose(x[0, ..., 0], 255 * RAMP, atol=4)


def test_an_edited_image_is_read_again(tmp_path):
    write(tmp_path, "train", "test")
    assert load_dataset(tmp_path).test.x[:].max() == 200
    Image.new("RGB", (6, 4), "white").save(tmp_path / "test/cat/0.PNG")
    assert load_dataset(tmp_path).test.x[:].max() == 255


def eps(path):
    Image.new("RGB", (6, 4)).save(file := io.BytesIO(), "EPS")
    path.write_bytes(file.getvalue())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda p: p.write_bytes(p.read_bytes()[:45]),
            r"3\.PNG cannot be read as an image.*remove it",
        ),
        (eps, r"3\.PNG cannot be read as an image \(its format is unknown"),
        (lambda p: p.rename(p.parents[1] / p.name), r"train/3\.PNG is at another level.*move it"),
        (lambda p: p.rename(p.with_suffix(".heic")), r"3\.heic and 0 more.*convert them"),
        (lambda p: (p.parents[1] / "dog").mkdir(), "dog holds no .*add some"),
        (lambda p: p.parent.rename(p.parents[1] / "cats"), "no training row has the class 'cat'"),
        (lambda p: (p.parent / "loop").symlink_to(p.parents[1]), "loop links to"),
    ],
)
def test_bad_files_are_named(tmp_path, damage, message):
    write(tmp_path, "train", "test")
    damage(tmp_path / "train/cat/3.PNG")
    with pytest.raises(DpshiftError, match=message):
        load_dataset(tmp_path)


def test_a_wrong_level_names_the_right_one(tmp_path):
    write(tmp_path / "pets", "train", "test")
    with pytest.raises(DpshiftError, match=r"too high; name .*pets$"):
        load_dataset(tmp_path)
    with pytest.raises(DpshiftError, match="name the folder above it"):
        load_dataset(tmp_path / "pets/train/cat")
