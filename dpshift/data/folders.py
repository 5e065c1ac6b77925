"""A dataset from folders of images: CLASS/, SPLIT/CLASS/ or DOMAIN/CLASS/."""

import dataclasses
import os
import warnings
from pathlib import Path

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import assembly, images
from dpshift.data.assembly import ROLES, TRAIN, Roster
from dpshift.data.categories import Categories, listing
from dpshift.data.cells import fold
from dpshift.data.dataset import Dataset
from dpshift.data.options import Options

_LAYOUTS = "CLASS/IMAGE, train/CLASS/IMAGE or DOMAIN/CLASS/IMAGE"
_UNREAD_IMAGES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".dng", ".cr2", ".nef", ".svg")
_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def load(root: Path, options: Options) -> Dataset:
    paths = image_files(root)
    places = [path.relative_to(root).parts[:-1] for path in paths]
    _check_levels(root, paths, places)

    def column(names: list[str]) -> Categories:
        # The slash keeps a folder called "NA" or "-" from passing for a missing value.
        return Categories(
            names, lambda row: f"{root}: {paths[row]} is in {names[row]!r}", "{}/".format
        )

    target = assembly.classes_of(column([place[-1] for place in places]), options.classes)
    roster = Roster(target)
    if len(places[0]) == 2:
        tops = [place[0] for place in places]
        roles = {top: ROLES.get(fold(top)) for top in set(tops)}
        if TRAIN in roles.values():
            # Any folder beside train/ that is no split is a shifted test set.
            domains = column(["train" if roles[top] is not None else top for top in tops])
            numbers = np.array(
                [assembly.TEST if roles[top] is None else roles[top] for top in tops]
            )
            roster = Roster(target, domains=domains, roles=numbers)
            options = dataclasses.replace(options, train_domains=("train",))
        else:
            roster = Roster(target, domains=column(tops))
    return assembly.assemble(
        root.resolve().name,
        root,
        roster,
        options,
        lambda train: images.read_images(root, paths, options.image_size),
    )


def image_files(root: Path) -> list[Path]:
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
        pictures = [path for path in here if path.suffix.lower() in images.SUFFIXES]
        found += pictures
        photos += [path for path in here if path.suffix.lower() in _UNREAD_IMAGES]
        if pictures or not folders:
            skipped += sorted(set(here) - set(pictures))
            empty += [] if pictures else [folder]
    if not found:
        raise DpshiftError(
            f"{root} holds no images; name a folder laid out as {_LAYOUTS}, or a CSV, Parquet or "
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


def _check_levels(root: Path, paths: list[Path], places: list[tuple[str, ...]]) -> None:
    depths = np.array([len(place) for place in places])
    usual = int(np.bincount(depths).argmax())
    if (depths != usual).any():
        raise DpshiftError(
            f"{paths[(depths != usual).argmax()]} is at another level than "
            f"{paths[(depths == usual).argmax()]}; move it into a class's folder, or remove it"
        )
    tops = sorted({place[0] for place in places if place})
    if usual == 0:
        raise DpshiftError(
            f"{root} holds images but no folders of classes; name the folder above it, or sort the "
            f"images as {_LAYOUTS}"
        )
    if usual > 1 and len(tops) == 1 and fold(tops[0]) not in ROLES:
        raise DpshiftError(f"{root} is a level too high; name {root / tops[0]}")
    if usual > 2:
        raise DpshiftError(
            f"{paths[0]} is too deep in {root}; name a folder laid out as {_LAYOUTS}"
        )
    if (
        usual == 1
        and any(ROLES.get(fold(top)) == TRAIN for top in tops)
        and all(fold(top) in ROLES for top in tops)
    ):
        raise DpshiftError(
            f"{root} has no folders of classes within {listing(tops)}; sort the images as "
            "train/CLASS/IMAGE, or list them in a table and set data.images"
        )
