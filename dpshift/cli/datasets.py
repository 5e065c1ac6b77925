"""`dpshift datasets`: what there is, what is present, and how to get the rest."""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli import arguments, report

_USAGE = "datasets [--data_dir DIR] [--download NAME,...]"
_OWN = (
    "An installed dataset needs no --data_dir.\n"
    "--dataset also takes tfds:NAME, a CSV, Parquet or .npz file, or a folder of images.\n"
    "Each dataset has its own terms of use; third_party/README.md in the repository lists them."
)


def run(command: str, argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    about = "where datasets are kept (default $DPSHIFT_DATA, or ~/dpshift_data)"
    flags.DEFINE_string("data_dir", None, about, flag_values=values)
    about = "datasets to fetch, by name or as tfds:NAME"
    flags.DEFINE_multi_string("download", None, about, flag_values=values)
    if arguments.wants_help(argv):
        print(arguments.help_text(_USAGE, values))
        return
    arguments.parse(command, values, argv)

    from dpshift import data

    def folder(name: str = "") -> Path:
        return Path(values.data_dir).expanduser() if values.data_dir else data.usual_folder(name)

    wanted = arguments.listed(values, "download")
    for name in wanted:
        if not name.startswith(data.PREFIX):
            checks.one_of("dataset", name, data.DATASETS)
    for name in wanted:
        _download(name, folder(name))
    if not wanted:
        _list(folder())


def _list(folder: Path) -> None:
    from dpshift.data import DATASETS

    rows, ways = [("Dataset", "Present", "What it is")], []
    for name, source in DATASETS.items():
        parts = [source, *filter(None, [DATASETS.get(source.needs)])]
        is_present, is_installed = all(p.is_in(folder) for p in parts), source.is_in(None)
        rows.append(
            (name, "installed" if is_installed else "yes" if is_present else "no", source.about)
        )
        if not (is_present or is_installed):
            ways.append((name, source.by_hand or f"dpshift datasets --download {name}"))
    print(f"In {folder}:", *report.aligned(rows), sep="\n")
    if ways:
        print("\nTo get one, with the same --data_dir:", *report.aligned(ways), sep="\n")
    print(f"\n{_OWN}")


def _download(name: str, folder: Path) -> None:
    from dpshift.data import DATASETS, PREFIX
    from dpshift.data.benchmarks import download
    from dpshift.data.readers import tfds

    if name.startswith(PREFIX):
        tfds.prepare(name.removeprefix(PREFIX), folder)
        print(f"{name} is prepared in {folder}")
        return
    source = DATASETS[name]
    if source.needs:
        _download(source.needs, folder)
    if source.is_in(folder):
        print(f"{name} is in {folder}" if source.downloads else f"{name} is present already")
        return
    if source.by_hand:
        raise DpshiftError(f"{name} must be fetched by hand: {source.by_hand}")
    download.fetch(source.downloads, folder)
    print(f"{name} is in {folder}")
