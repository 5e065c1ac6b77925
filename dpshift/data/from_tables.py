"""A study's `Dataset` from tables with label, group and domain columns."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import assembly, lazy, preprocessing
from dpshift.data.assembly import RowInfo, RowTargets
from dpshift.data.categories import Categories
from dpshift.data.dataset import Dataset
from dpshift.data.lazy import Inputs
from dpshift.data.options import DataOptions
from dpshift.data.readers import images
from dpshift.data.readers.cells import fold
from dpshift.data.readers.tables import JoinedTables

FILE = "file"  # the domain that is each row's file, unless a column has that name


def require_label(source: object, options: DataOptions) -> None:
    """Refuses options that name no label column."""
    if not options.label:
        raise DpshiftError(f"name the column of {source} to predict in --label, or data.label")


def load(
    name: str, paths: Sequence[Path], options: DataOptions, tests: Sequence[Path] = ()
) -> Dataset:
    """Reads CSV or Parquet files as one dataset. The files in `tests` hold its test rows."""
    require_label(paths[0], options)
    joined = JoinedTables.read([*paths, *tests], [options.label], options.dialect)
    roles = None
    if tests:
        if options.split:
            raise DpshiftError("data.split and data.test_file both name test rows; leave one out")
        roles = np.repeat(
            [assembly.TRAIN] * len(paths) + [assembly.TEST] * len(tests), joined.sizes
        )
    return from_joined(name, joined, options, roles=roles)


def from_joined(
    name: str,
    joined: JoinedTables,
    options: DataOptions,
    *,
    roles: np.ndarray | None = None,
    target: RowTargets | None = None,
    inputs: Inputs | None = None,
) -> Dataset:
    """Builds a dataset from tables that have been read.

    Args:
      name: the dataset's name.
      joined: the tables.
      options: which column is what, and how to divide the rows.
      roles: TRAIN, VALIDATION or TEST for each row, if the source says.
      target: each row's label, in place of the label column.
      inputs: each row's inputs, in place of the other columns.
    """
    label, domain, unit, split = map(
        fold, (options.label, options.domain, options.unit, options.split)
    )
    text, categorical, numeric, drop = (
        [fold(column) for column in listed]
        for listed in (options.text, options.categorical, options.numeric, options.drop)
    )
    groupings = [_crossed(joined, entry) for entry in options.groups]
    by_file = domain == FILE and FILE not in joined.names
    named = [unit, split, options.images, "" if by_file else domain, *drop]
    named += [*text, *categorical, *numeric]
    joined.require([label, *filter(None, named), *(c for columns in groupings for c in columns)])

    if domain and any(domain in columns for columns in groupings):
        raise DpshiftError(
            f"{joined.tables[0].path}: {domain!r} is the domain, whose values are scored apart "
            "already; take it out of data.groups"
        )
    if options.exclude:
        is_kept = _kept(joined, options.exclude)
        joined, roles = joined.subset(is_kept), None if roles is None else roles[is_kept]
        target = target and target._replace(y=target.y[is_kept])
        inputs = None if inputs is None else lazy.take(inputs, is_kept)

    if options.task == "regression":
        target = RowTargets(joined.targets(label))
    y, class_names = target or assembly.classes_of(joined.categories(label), options.classes)

    def column(name: str) -> Categories:
        if name == label and class_names:  # as merged
            return Categories(np.array(class_names)[y], str, str)
        return joined.categories(name)

    info = RowInfo(
        RowTargets(y, class_names),
        [{name: column(name) for name in columns} for columns in groupings],
        _files(joined) if by_file else joined.categories(domain) if domain else None,
        joined.persons(unit) if unit else None,
        assembly.roles_of(joined.categories(split)) if split else roles,
    )
    not_inputs = {label, domain, split, unit, *drop}
    source = joined.tables[0].path

    def encode(train: np.ndarray) -> tuple[Inputs, str]:
        if options.text_encoder and (inputs is not None or options.images):
            raise DpshiftError(f"{source} has no texts to encode; name a model of images, or none")
        if inputs is not None:
            return inputs, ""
        if options.images:
            paths = image_paths(joined, fold(options.images))
            return images.cached_images(source, paths, options.image_size)
        names = [name for name in joined.names if name not in not_inputs]
        return preprocessing.encode(
            joined,
            names,
            train,
            text=text,
            categorical=categorical,
            numeric=numeric,
            vocabulary=options.vocabulary,
            text_encoder=options.text_encoder,
        )

    return assembly.assemble(name, source, info, options, encode)


def _kept(joined: JoinedTables, exclusions: Sequence[str]) -> np.ndarray:
    """Marks the rows that match no exclusion, each of which reads `column: this|that`."""
    is_kept = np.ones(sum(joined.sizes), bool)
    for entry in exclusions:
        name, _, values = entry.partition(": ")
        if not values:
            raise DpshiftError(f"data.exclude takes entries like 'site: a|b', not {entry!r}")
        joined.require([name])
        is_kept &= assembly.chosen(joined.categories(fold(name)), [entry], "data.exclude")[0] < 0
    if not is_kept.any():
        raise DpshiftError(f"{joined.tables[0].path}: data.exclude leaves no rows; exclude fewer")
    return is_kept


def _crossed(joined: JoinedTables, entry: str) -> list[str]:
    """Returns the columns of an entry such as `this+that`."""
    return [fold(entry)] if fold(entry) in joined.names else [fold(c) for c in entry.split("+")]


def _files(joined: JoinedTables) -> Categories:
    """Makes a column that holds the name of each row's file."""
    stems = [Path(table.path.name.removesuffix(".gz")).stem for table in joined.tables]
    if len(set(map(fold, stems))) < len(stems):
        stems = [f"{t.path.parent.name}/{s}" for t, s in zip(joined.tables, stems, strict=True)]
    return Categories(np.repeat(stems, joined.sizes), str)


def image_paths(joined: JoinedTables, column: str) -> list[Path]:
    """Returns the files that a column names, relative to the folder of its table."""
    paths = []
    for table in joined.tables:
        for row, cell in enumerate(table.columns[column]):
            path = table.path.parent / PureWindowsPath(cell.strip()).as_posix()
            if not path.is_file():
                raise DpshiftError(
                    f"{table.quote(row, column)}, but there is no file {path}; restore the image, "
                    "or correct or remove the row"
                )
            paths.append(path)
    return paths
