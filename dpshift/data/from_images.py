"""A study's `Dataset` from folders of images: CLASS/, SPLIT/CLASS/ or DOMAIN/CLASS/."""

import dataclasses
from pathlib import Path

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import assembly
from dpshift.data.assembly import ROLES, TRAIN, RowInfo
from dpshift.data.categories import Categories, listing
from dpshift.data.dataset import Dataset
from dpshift.data.options import DataOptions
from dpshift.data.readers import images
from dpshift.data.readers.cells import fold
from dpshift.data.readers.images import LAYOUTS, images_below


def load(root: Path, options: DataOptions) -> Dataset:
    """Reads the images below `root`, with classes, splits and domains from their folders."""
    paths = images_below(root)
    places = [path.relative_to(root).parts[:-1] for path in paths]
    _check_levels(root, paths, places)

    def column(names: list[str]) -> Categories:
        # The slash keeps a folder called "NA" or "-" from passing for a missing value.
        return Categories(
            names, lambda row: f"{root}: {paths[row]} is in {names[row]!r}", "{}/".format
        )

    target = assembly.classes_of(column([place[-1] for place in places]), options.classes)
    info = RowInfo(target)
    if len(places[0]) == 2:
        tops = [place[0] for place in places]
        roles = {top: ROLES.get(fold(top)) for top in set(tops)}
        if TRAIN in roles.values():
            # Any folder beside train/ that is no split is a shifted test set.
            domains = column(["train" if roles[top] is not None else top for top in tops])
            numbers = np.array(
                [assembly.TEST if roles[top] is None else roles[top] for top in tops]
            )
            info = RowInfo(target, domains=domains, roles=numbers)
            options = dataclasses.replace(options, train_domains=("train",))
        else:
            info = RowInfo(target, domains=column(tops))
    return assembly.assemble(
        root.resolve().name,
        root,
        info,
        options,
        lambda train: images.cached_images(root, paths, options.image_size),
    )


def _check_levels(root: Path, paths: list[Path], places: list[tuple[str, ...]]) -> None:
    """Refuses any other layout. `places` holds the folders between `root` and each image."""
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
            f"images as {LAYOUTS}"
        )
    if usual > 1 and len(tops) == 1 and fold(tops[0]) not in ROLES:
        raise DpshiftError(f"{root} is a level too high; name {root / tops[0]}")
    if usual > 2:
        raise DpshiftError(f"{paths[0]} is too deep in {root}; name a folder laid out as {LAYOUTS}")
    if (
        usual == 1
        and any(ROLES.get(fold(top)) == TRAIN for top in tops)
        and all(fold(top) in ROLES for top in tops)
    ):
        raise DpshiftError(
            f"{root} has no folders of classes within {listing(tops)}; sort the images as "
            "train/CLASS/IMAGE, or list them in a table and set data.images"
        )
