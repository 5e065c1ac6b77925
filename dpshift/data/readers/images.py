"""Finds image files, and decodes them to uint8 rows of one size.

Every command decodes alike, one image at a time. A release calls `read_pixels` with a size and
colours that the user gave, since learning them from the images would let one image change all the
others. A study calls `cached_images`, which does learn them, and keeps a copy on disk.
"""

import contextlib
import functools
import io
import itertools
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data import cache
from dpshift.data.lazy import Inputs, LazyRows

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm"),
)
LAYOUTS = "CLASS/IMAGE, train/CLASS/IMAGE or DOMAIN/CLASS/IMAGE"
_UNREAD_IMAGES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".dng", ".cr2", ".nef", ".svg")
_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
# Pillow hands some other formats, such as EPS, to programs that run the file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_USUAL_SIDE, _LARGEST_KEPT = 224, 256
_BATCH = 64
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_DIMMEST = 16  # in 8 bits, what is left of 12-bit data in a 16-bit file
_PILLOW_SETTINGS = threading.RLock()

# A file, or its name and its bytes.
Encoded = Path | tuple[str, bytes]


class Layout(NamedTuple):
    """The size in pixels, and the colours, that every image is converted to."""

    width: int
    height: int
    is_grey: bool


def read_pixels(paths: Sequence[Path], layout: Layout) -> Inputs:
    """Reads images for a release or a prediction, in a given layout and with no lasting copy."""
    return cache.temporary_rows(decoded(paths, functools.partial(fitted, layout)), len(paths))


def cached_images(source: object, paths: Sequence[Path], side: int) -> tuple[LazyRows, str]:
    """Reads a study's images through the cache. Returns them, and a note on their size.

    Args:
      source: what messages call the images.
      paths: their files.
      side: the side of the square to scale them to; 0 leaves it to `common_layout`.
    """

    def decode(notes: dict[str, Any]) -> Iterator[np.ndarray]:
        return decoded(paths, functools.partial(fitted, common_layout(paths, side)))

    rows, _ = cache.cached_rows(source, paths, ("images as shown", side), len(paths), decode)
    return rows, size_note(rows)


def size_note(rows: LazyRows) -> str:
    """Describes the images' size and colours in a sentence for the report."""
    height, width, channels = rows.row_shape
    kind = {1: "grey", 3: "in colour"}.get(channels, f"with {channels} channels")
    return f"Images are {width}x{height} pixels, {kind}."


def holds_images(path: Path) -> bool:
    """Returns whether the path is a folder, or is named as an image."""
    return path.is_dir() or path.suffix.lower() in SUFFIXES


def list_images(path: Path) -> list[Path]:
    """Lists one image, or all those below a folder, in order of their paths."""
    return sorted(images_below(path)) if path.is_dir() else [path]


def images_below(root: Path) -> list[Path]:
    """Lists the images below a folder, in the order of a sorted walk.

    Hidden files are ignored. An empty folder or an image of an unsupported kind is refused, since a
    class or part of one would be lost without a word.
    """

    def is_wanted(name: str) -> bool:
        return not name.startswith(".") and name.lower() not in _LITTER

    def refuse(error: OSError) -> None:
        raise error

    found, skipped, empty, photos = [], [], [], []
    for place, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(place)
        if folder.resolve() in (parent.resolve() for parent in folder.parents) and folder != root:
            raise DpshiftError(f"{folder} links to a folder that holds it; remove the link")
        folders[:] = sorted(filter(is_wanted, folders))
        here = [folder / name for name in sorted(filter(is_wanted, names))]
        pictures = [path for path in here if path.suffix.lower() in SUFFIXES]
        found += pictures
        photos += [path for path in here if path.suffix.lower() in _UNREAD_IMAGES]
        if pictures or not folders:
            skipped += sorted(set(here) - set(pictures))
            empty += [] if pictures else [folder]
    if not found:
        raise DpshiftError(
            f"{root} holds no images; name a folder laid out as {LAYOUTS}, or a CSV, Parquet or "
            ".npz file"
        )
    if empty:
        raise DpshiftError(f"{empty[0]} holds no PNG, JPEG or like images; add some, or remove it")
    if photos:
        raise DpshiftError(
            f"{photos[0]} and {len(photos) - 1:,} more are images of a kind that dpshift does not "
            "read; convert them to PNG or JPEG, or remove them"
        )
    if skipped:
        warnings.warn(
            f"skipped {len(skipped):,} files that are not images, such as {skipped[0]}",
            stacklevel=2,
        )
    return found


def common_layout(files: Iterable[Encoded], side: int) -> Layout:
    """Chooses a layout from the images themselves, so it is not private.

    Small images of one size keep it, unless a `side` is given. Others become squares. The result is
    grey only if every image is.
    """
    sizes, is_grey = set(), True
    with _our_pixel_limit():
        for file in files:
            with opened(file) as image:
                sizes.add(_shown_size(image))
                is_grey &= image.mode in _GREY_MODES
    if not side and len(sizes) == 1 and max(size := sizes.pop()) <= _LARGEST_KEPT:
        return Layout(*size, is_grey)
    return Layout(side or _USUAL_SIDE, side or _USUAL_SIDE, is_grey)


def _shown_size(image: Image.Image) -> tuple[int, int]:
    # The size of a large image is never kept, so it need not be decoded.
    if max(image.size) <= _LARGEST_KEPT and (
        image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
    ):
        return ImageOps.exif_transpose(image).size
    return image.size


def decoded(
    files: Iterable[Encoded], prepare: Callable[[Image.Image], Image.Image]
) -> Iterator[np.ndarray]:
    """Yields the images in blocks of NHWC pixels. `prepare` must give them all one size."""

    def pixels(file: Encoded) -> np.ndarray:
        with opened(file) as image:
            return np.atleast_3d(np.asarray(prepare(image)))

    remaining = iter(files)
    with ThreadPoolExecutor(4) as pool:
        while batch := list(itertools.islice(remaining, _BATCH)):
            with _our_pixel_limit():
                block = np.stack(list(pool.map(pixels, batch)))
            yield block


def fitted(layout: Layout, image: Image.Image) -> Image.Image:
    """Scales the upright image to cover the layout, and cuts it at the centre."""
    return ImageOps.fit(upright(image, layout.is_grey), layout[:2], Image.Resampling.BILINEAR)


def upright(image: Image.Image, is_grey: bool = False) -> Image.Image:
    """Returns the image as a viewer shows it: turned by its EXIF tag, in 8 bits, and on white."""
    image = _in_eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("L" if is_grey else "RGB")


class _RangeError(ValueError):
    """The pixels' range is unknown, and a guess from one image would differ for the next."""


def _in_eight_bits(stored: Image.Image) -> Image.Image:
    # Pillow cuts 16-bit colour to 8 bits as it loads, and takes signed bytes for unsigned ones.
    is_deep = re.search(r"(RGB[AaX]?|LA|CMYK);16[BLN]", str(getattr(stored, "tile", "")))
    is_signed = 2 in getattr(stored, "tag_v2", {}).get(ExifTags.Base.SampleFormat, ())
    image = ImageOps.exif_transpose(stored)
    if image.mode == "F":
        raise _RangeError("floats of unknown range")
    if image.mode.startswith("I"):
        pixels = np.asarray(image)
        if pixels.min() < 0 or pixels.max() > 65535:
            raise _RangeError("negative or beyond 16 bits")
        is_dim = pixels.min() < pixels.max() < 256 * _DIMMEST
        image = Image.fromarray((pixels / 257).round().astype(np.uint8))
    elif is_signed and np.asarray(image).max() > 127:
        raise _RangeError("negative")
    else:
        is_dim = is_deep and np.asarray(image.convert("RGB")).max() < _DIMMEST
    if is_dim:
        raise _RangeError("in 12 or fewer of their 16 bits, so that it would be nearly black")
    return image


@contextlib.contextmanager
def opened(file: Encoded) -> Iterator[Image.Image]:
    """Opens an image, and turns any failure to decode it into an error that names the file."""
    name = file if isinstance(file, Path) else file[0]
    try:
        # Given a path, Pillow maps a grey TIFF into memory, and scrambles one that is turned.
        with (
            file.open("rb") if isinstance(file, Path) else io.BytesIO(file[1]) as content,
            Image.open(content, formats=_FORMATS) as image,
        ):
            limits.IMAGE_PIXELS.check(name, image.width * image.height)
            _check_one_picture(name, image)
            yield image
    except DpshiftError:
        raise
    except _RangeError as error:
        raise DpshiftError(
            f"{name}: its pixels are {error}; scale all the images alike to 0 to 255 and save them "
            "as PNG, or save the values as x in an .npz file"
        ) from error
    except Exception as error:  # decoders raise many kinds
        # At twice the limit Pillow refuses first, and only its message has the size.
        if size := re.match(r"Image size \((\d+) pixels\)", str(error)):
            limits.IMAGE_PIXELS.check(name, int(size[1]))
        problem = (
            "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        )
        raise DpshiftError(
            f"{name} cannot be read as an image ({problem}); replace it with a whole PNG or JPEG "
            "file, or remove it"
        ) from error


def _check_one_picture(name: object, image: Any) -> None:
    """Refuses several pages or frames. A JPEG's previews and a TIFF's thumbnails are fine."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    for page in range(1, image.n_frames):
        image.seek(page)
        if image.format != "TIFF" or not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1:
            raise DpshiftError(
                f"{name} holds several pages or frames; save each as an image of its own, or keep "
                "only the one that you mean"
            )
    image.seek(0)


@contextlib.contextmanager
def _our_pixel_limit() -> Iterator[None]:
    """Puts dpshift's limit in place of Pillow's, which is global and warns of phone photos."""
    with _PILLOW_SETTINGS, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, limits.IMAGE_PIXELS.most
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = usual
