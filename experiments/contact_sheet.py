"""Draws one image under all 19 corruptions at 5 severities."""

from collections.abc import Sequence

import jax
import numpy as np
from absl import app, flags
from PIL import Image, ImageDraw, ImageFont

import dpshift
from dpshift.shifts.corruptions import APPROXIMATED, CORRUPTIONS

_OUT = flags.DEFINE_string("out", "corruptions.png", "the picture to write")
_DATASET = flags.DEFINE_string("dataset", None, "use its first test image, not a drawing")
_DATA_DIR = flags.DEFINE_string("data_dir", None, "the folder that holds the dataset")
_CELL, _STEP, _LABEL, _HEAD, _ROWS = 64, 68, 140, 24, 10


def drawing() -> np.ndarray:
    """A house and a tree, at CIFAR-10's size."""
    sky = np.linspace((70, 130, 210), (200, 220, 235), 256)[:, None].repeat(256, axis=1)
    image = Image.fromarray(sky.astype(np.uint8))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 190, 256, 256), fill=(95, 140, 70))
    draw.ellipse((195, 20, 235, 60), fill=(245, 215, 110))
    draw.rectangle((40, 115, 150, 210), fill=(215, 195, 160))
    draw.polygon([(25, 118), (95, 55), (165, 118)], fill=(160, 65, 50))
    for box in ((55, 135, 80, 160), (105, 150, 133, 210), (196, 150, 210, 215)):
        draw.rectangle(box, fill=(70, 50, 40))
    draw.ellipse((168, 90, 240, 170), fill=(45, 100, 55))
    return np.asarray(image.resize((32, 32), Image.Resampling.LANCZOS))


def main(_: Sequence[str]) -> None:
    named = _DATASET.value and dpshift.load_dataset(_DATASET.value, _DATA_DIR.value)
    clean = named.test.x[0] if named else drawing()
    rows = {"none": [clean]}
    for name in CORRUPTIONS:
        label = name + ("\n(approximated)" if name in APPROXIMATED else "")
        corrupted = (dpshift.corrupt(jax.random.key(s), clean[None], name, s) for s in range(1, 6))
        rows[label] = [np.asarray(images[0]) for images in corrupted]

    width = _LABEL + 5 * _STEP
    sheet = Image.new("RGB", (2 * width, _HEAD + _ROWS * _STEP), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for number, (label, images) in enumerate(rows.items()):
        left, top = number // _ROWS * width + _LABEL, _HEAD + number % _ROWS * _STEP
        draw.text((left - 8, top + _CELL / 2), label, "black", font, "rm", align="right")
        for place, image in enumerate(images):
            cell = Image.fromarray(image if image.shape[2] == 3 else image[..., 0])
            sheet.paste(
                cell.resize((_CELL, _CELL), Image.Resampling.NEAREST), (left + place * _STEP, top)
            )
            if number % _ROWS == 1:
                draw.text(
                    (left + place * _STEP + _CELL / 2, 4), str(place + 1), "black", font, "mt"
                )
    sheet.save(_OUT.value, optimize=True)


if __name__ == "__main__":
    app.run(main)
