"""Builds a study's `Dataset` from a user's rows: its classes, groups, splits and shifted sets."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.categories import Categories, listing
from dpshift.data.dataset import NO_GROUP, Dataset, Split, natural_sets
from dpshift.data.lazy import Inputs
from dpshift.data.options import DataOptions
from dpshift.data.persons import Persons

TRAIN, VALIDATION, TEST = range(3)
ROLES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


class RowTargets(NamedTuple):
    """Each row's class number, with the classes' names; or floats to regress on, with none."""

    y: np.ndarray
    class_names: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class RowInfo:
    """What is known of each row besides its inputs.

    Attributes:
      groupings: for each way of grouping, the columns that it crosses, by name.
      domains: the column that says which distribution a row is from.
      units: whose row it is.
      roles: TRAIN, VALIDATION or TEST, where the source says.
    """

    target: RowTargets
    groupings: Sequence[Mapping[str, Categories]] = ()
    domains: Categories | None = None
    units: Persons | None = None
    roles: np.ndarray | None = None


def assemble(
    name: str,
    source: object,
    info: RowInfo,
    options: DataOptions,
    encode: Callable[[np.ndarray], tuple[Inputs, str]],
) -> Dataset:
    """Divides the rows into splits and shifted sets, and returns the `Dataset`.

    Args:
      name: the dataset's name.
      source: the file that errors name.
      info: each row's label, and its groups, domain, person and role if it has them.
      options: how to divide the rows.
      encode: from the numbers of the training rows to every row's inputs and a note for the report.
        It is called after the division, so that it can learn from the training rows alone.
    """
    y, class_names = info.target
    try:
        splits, shifted, division = _divided(info, options)
        groups, group_names, left_out = _groups(info.groupings, options.min_group_rows)
    except DpshiftError as error:
        raise DpshiftError(f"{source}: {str(error).removeprefix(f'{source}: ')}") from error
    if absent := sorted(set(range(len(class_names))) - set(y[splits[TRAIN]].tolist())):
        raise DpshiftError(
            f"{source}: no training row has the class {class_names[absent[0]]!r}; add some, "
            "correct its spelling, or merge it with another in data.classes"
        )
    x, preparation = encode(splits[TRAIN])
    sizes = "{:,} training, {:,} validation and {:,} test rows".format(*map(len, splits))
    notes = [division, f"The data has {sizes}.", preparation, left_out]
    if not class_names:
        y = _standardised(source, y, splits[TRAIN])
        notes.append("The target is standardised by the training rows' mean and deviation.")
    rows = Split(x, y, groups, info.units.codes if info.units else None)
    return Dataset(
        name,
        rows.take(splits[TRAIN]),
        rows.take(splits[TEST]),
        tuple(class_names),
        rows.take(splits[VALIDATION]) if len(splits[VALIDATION]) else None,
        group_names=group_names,
        shifted=natural_sets({domain: rows.take(found) for domain, found in shifted.items()}),
        about=" ".join(filter(None, notes)),
        source=str(source),
    )


def classes_of(labels: Categories, declared: Sequence[str]) -> RowTargets:
    """Numbers the classes: the `declared` ones in their order, or else every label, sorted."""
    if declared:
        y, names = chosen(labels, declared, "data.classes")
        if (y < 0).any():
            raise DpshiftError(
                f"{labels.place(int(y.argmin()))}, which is not among data.classes; correct or "
                "remove the row, or add the class"
            )
        return RowTargets(y, names)
    labels.refuse_missing(
        "class", "fill it in, skip such rows with data.exclude, or list the value in data.classes"
    )
    labels.point_out_merges("list both in data.classes")
    if len(labels.keys) < 2:
        raise DpshiftError(f"{labels.place(0)}, as has every row; name a label with two classes")
    if labels.counts.min() == 1:
        raise DpshiftError(
            f"{labels.place_of(int(labels.counts.argmin()))}, a class that no other row has; "
            "correct or remove the row, list data.classes, or set data.task=regression"
        )
    return RowTargets(labels.codes, labels.names)


def roles_of(column: Categories) -> np.ndarray:
    """Reads a column of split names, or of 0, 1 and 2, as TRAIN, VALIDATION and TEST."""
    # Without a 2, nothing says whether 1 marks training, validation or test rows.
    numbered = {str(role): role for role in (TRAIN, VALIDATION, TEST) if "2" in column.keys}
    known = ROLES | numbered
    for code, key in enumerate(column.keys):
        if key not in known:
            raise DpshiftError(f"{column.place_of(code)}; write train, validation or test")
    return np.array([known[key] for key in column.keys])[column.codes]


def chosen(
    column: Categories, entries: Sequence[str], setting: str
) -> tuple[np.ndarray, list[str]]:
    """Calls `column.chosen(entries)`, and adds the file and the `setting` to its errors."""
    try:
        numbers, names = column.chosen(entries)
    except DpshiftError as error:
        raise DpshiftError(f"{column.place(0).partition(': ')[0]}: {setting}: {error}") from error
    return numbers, names


def held_out(rng: np.random.Generator, owners: np.ndarray, share: float) -> np.ndarray:
    """Marks all the rows of a random `share` of the owners. `owners` has an id for each row."""
    names, index = np.unique(owners, return_inverse=True)
    return (rng.permutation(len(names)) < share * len(names))[index]


def _standardised(source: object, y: np.ndarray, train: np.ndarray) -> np.ndarray:
    y = y.astype(np.float32) if y.dtype.itemsize == 2 and y.dtype.kind == "f" else y
    with np.errstate(over="ignore", invalid="ignore"):
        mean, deviation = y[train].mean(), y[train].std()
    if deviation == 0:
        raise DpshiftError(f"{source}: every training row has the same target; name another")
    if not np.isfinite(deviation):  # dividing by it would make every target zero
        raise DpshiftError(
            f"{source}: a target of {np.abs(y[train]).max():.3g} is too large to standardise; "
            "remove such rows, or scale the targets down"
        )
    return (y - mean) / deviation


def _divided(
    info: RowInfo, options: DataOptions
) -> tuple[list[np.ndarray], dict[str, np.ndarray], str]:
    """Returns the row numbers of each role and of each shifted set, and a note."""
    count, rng = len(info.target.y), np.random.default_rng(options.seed)
    owners = info.units.codes if info.units else np.arange(count)
    is_home, away, note = _domains(info.domains, options, count)
    if options.exclude:
        note += f" Rows with {'; '.join(options.exclude)} are left out."

    roles = np.full(count, TRAIN) if info.roles is None else info.roles.copy()
    if info.units:
        _check_one_role_each(info.units, roles)
    for role, share in ((TEST, options.test_fraction), (VALIDATION, options.validation_fraction)):
        if not (roles[is_home] == role).any():
            unassigned = np.flatnonzero(roles == TRAIN)
            roles[unassigned[held_out(rng, owners[unassigned], share)]] = role
    splits = [np.flatnonzero(is_home & (roles == role)) for role in (TRAIN, VALIDATION, TEST)]
    if not len(splits[TRAIN]):
        raise DpshiftError("no row is left to train on; add rows, or hold out fewer")

    # Dropping only the people who were trained on would leave a biased sample of each domain.
    if any(np.isin(owners[rows], owners[is_home]).any() for rows in away.values()):
        away = {name: rows & (roles == TEST) for name, rows in away.items()}
        note += " Some people are in several domains, so each keeps only the test split's people."
    return splits, {name: np.flatnonzero(rows) for name, rows in away.items()}, note.strip()


def _check_one_role_each(units: Persons, roles: np.ndarray) -> None:
    first = np.unique(units.codes, return_index=True)[1]
    if (differs := roles != roles[first][units.codes]).any():
        raise DpshiftError(
            f"a person is in two splits ({units.place(int(differs.argmax()))}); keep each person's "
            "rows in one, or let dpshift make the splits"
        )


def _domains(
    domains: Categories | None, options: DataOptions, count: int
) -> tuple[np.ndarray, dict[str, np.ndarray], str]:
    """Returns a mask of the training domains' rows, one for each test domain, and a note."""
    if domains is None:
        if options.train_domains or options.test_domains:
            raise DpshiftError("its rows have no domains to choose from; set data.domain")
        return np.ones(count, bool), {}, ""
    if not (options.train_domains or options.test_domains):
        raise DpshiftError(f"set data.train_domains to one or more of {listing(domains.names)}")
    if both := set(options.train_domains) & set(options.test_domains):
        raise DpshiftError(
            f"{min(both)!r} is in data.train_domains and in data.test_domains; take it out of one"
        )
    domains.point_out_merges("list both in data.train_domains or data.test_domains")
    try:
        numbers, names = domains.chosen([*options.train_domains, *options.test_domains])
    except DpshiftError as error:
        raise DpshiftError(f"in data.train_domains or data.test_domains, {error}") from error
    first = len(options.train_domains)
    away, home_names, names = numbers - first, names[:first], names[first:]
    is_home = (away < 0) & ((numbers >= 0) | (first == 0))
    if not options.train_domains:
        home_names = [domains.names[code] for code in np.unique(domains.codes[is_home])]
    if not options.test_domains:
        others = np.unique(domains.codes[~is_home])
        limits.DOMAINS.check("it", len(others))
        names = [domains.names[code] for code in others]
        away = np.where(is_home, -1, np.searchsorted(others, domains.codes))
    sets = {name: away == number for number, name in enumerate(names)}
    if len(sets) < len(names):
        raise DpshiftError("two of data.test_domains have one name; rename one")
    return is_home, sets, f"Models are trained on {listing(home_names)}."


def _groups(
    groupings: Sequence[Mapping[str, Categories]], least: int
) -> tuple[np.ndarray | None, tuple[str, ...], str]:
    """Returns each row's groups, their names, and a note on those with under `least` rows."""
    columns: list[np.ndarray] = []
    names: list[str] = []
    small: list[str] = []
    for grouping in groupings:
        for column in grouping.values():
            column.point_out_merges("rename one")
        codes = np.stack([column.codes for column in grouping.values()], axis=1)
        found, index, counts = np.unique(codes, axis=0, return_inverse=True, return_counts=True)
        is_kept = counts >= least
        limits.GROUPS.check("+".join(grouping), int(is_kept.sum()), "makes")
        if is_kept.sum() < 2:
            raise DpshiftError(
                f"{'+'.join(grouping)} makes {is_kept.sum():,} groups, not 2 or more; "
                "change data.groups or data.min_group_rows"
            )
        labels = [
            ", ".join(
                f"{name}: {column.names[code]}"
                for (name, column), code in zip(grouping.items(), row, strict=True)
            )
            for row in found
        ]
        columns.append(
            np.where(is_kept, len(names) + is_kept.cumsum() - 1, NO_GROUP)[index.ravel()]
        )
        names += itertools.compress(labels, is_kept)
        small += itertools.compress(labels, ~is_kept)
    if not columns:
        return None, (), ""
    note = f"Groups of under {least:,} rows are not scored: {listing(small)}." if small else ""
    return columns[0] if len(columns) == 1 else np.stack(columns, axis=1), tuple(names), note
