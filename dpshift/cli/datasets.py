"""`dpshift datasets`: what there is, what is present, and how to get the rest."""

from pathlib import Path

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli import report
from dpshift.cli.arguments import Arguments, Command, Flag

_USAGE = "datasets [--data_dir DIR] [--download NAME,...]"
_NOTES = (
    "An installed dataset needs no --data_dir.\n"
    "--dataset also takes tfds:NAME, a CSV, Parquet or .npz file, or a folder of images.\n"
    "Each dataset has its own terms of use; third_party/README.md in the repository lists them."
)
_FLAGS = (
    Flag("data_dir", "where datasets are kept (default $DPSHIFT_DATA, or ~/dpshift_data)"),
    Flag("download", "datasets to fetch, by name or as tfds:NAME", "list"),
)


def _run(args: Arguments) -> None:
    from dpshift import data

    def folder(name: str = "") -> Path:
        return Path(args.data_dir).expanduser() if args.data_dir else data.usual_folder(name)

    wanted = args.download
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
    print(f"\n{_NOTES}")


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


COMMAND = Command(_USAGE, _FLAGS, _run)
