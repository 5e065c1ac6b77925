import functools
import gzip
import hashlib
import http.server
import io
import re
import tarfile
import threading
import zipfile
from pathlib import Path

import pytest

from dpshift import DpshiftError
from dpshift.cli import main
from dpshift.data import DATASETS
from dpshift.data.benchmarks.download import Download, fetch


class Host(http.server.SimpleHTTPRequestHandler):
    """Like some real ones, it turns Python's default user agent away."""

    def do_GET(self):
        if self.headers["User-Agent"].startswith("Python-urllib"):
            self.send_error(403)
        elif (Path(self.directory) / "down").exists() and self.path.endswith("second.gz"):
            self.send_error(503)
        else:
            super().do_GET()


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Puts a file on a local server, and gives its address."""
    (root := tmp_path / "served").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(Host, directory=root)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def put(name, content):
            (root / name).write_bytes(content)
            return f"http://127.0.0.1:{server.server_port}/{name}"

        yield put
        server.shutdown()


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_a_dataset_is_absent_then_downloaded_then_present(tmp_path, serve, monkeypatch, capsys):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("deep/diabetic_data.csv", "rows")
        archive.writestr("other.txt", "")
    download = Download(
        serve("d.zip", packed.getvalue()), "diabetes130", {"diabetic_data.csv": sha256(b"rows")}
    )
    monkeypatch.setitem(
        DATASETS, "diabetes130", DATASETS["diabetes130"]._replace(downloads=(download,))
    )
    monkeypatch.setenv("DPSHIFT_DATA", str(folder := tmp_path / "data"))

    def run(*flags):
        assert main.run(["datasets", *flags]) == 0
        return capsys.readouterr().out

    before = run()
    assert all(re.search(rf"^  {name} +(yes|no|installed) ", before, re.M) for name in DATASETS)
    assert "dpshift datasets --download diabetes130" in before
    assert not folder.exists()
    run("--download", "diabetes130")
    assert [path.name for path in folder.rglob("*")] == ["diabetes130", "diabetic_data.csv"]
    assert re.search("diabetes130 +yes", run())


def test_a_tar_archive_is_unpacked_beside_the_user_s_files(tmp_path, serve, monkeypatch):
    extract = tarfile.TarFile.extractall  # before Python 3.11.4 it takes no filter
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda archive, path: extract(archive, path))
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name in ("set/a", "set/b"):
            archive.addfile(tarfile.TarInfo(name))
    (folder := tmp_path / "data/set").mkdir(parents=True)
    (folder / "a").write_text("mine")
    content = packed.getvalue()
    fetch([Download(serve("s.tar.gz", content), "", {"s.tar.gz": sha256(content)})], folder.parent)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"a": "mine", "b": ""}


@pytest.mark.parametrize(
    ("name", "end", "message"),
    [
        ("a.gz", "", "SHA-256"),
        ("a.zip", "", "not the expected archive"),
        ("a.gz", "x", "cannot download"),
    ],
)
def test_a_bad_download_leaves_nothing(tmp_path, serve, name, end, message):
    download = Download(serve(name, b"cut sho") + end, "", {name: sha256(b"cut short")})
    with pytest.raises(DpshiftError, match=f"{message}.*by hand"):
        fetch([download], tmp_path / "data")
    assert not list((tmp_path / "data").iterdir())


def test_a_tar_archive_writes_nothing_outside_its_folder(tmp_path, serve):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("../../stray"))
    content = packed.getvalue()
    with pytest.raises(DpshiftError, match="outside its folder"):
        fetch([Download(serve("s.tar", content), "", {"s.tar": sha256(content)})], tmp_path / "d")
    assert not list(tmp_path.rglob("stray"))


def test_a_host_that_goes_down_is_named_and_the_same_command_finishes_later(
    tmp_path, serve, monkeypatch, capsys
):
    names = ["train-images-idx3-ubyte.gz", "second.gz"]
    parts = tuple(Download(serve(name, b"x"), "mnist", {name: sha256(b"x")}) for name in names)
    monkeypatch.setitem(DATASETS, "mnist", DATASETS["mnist"]._replace(downloads=parts))
    command = ["datasets", f"--data_dir={tmp_path / 'data'}", "--download=mnist"]
    serve("down", b"")
    assert main.run(command) == 2
    assert re.search(r"503.*host may be down.*by hand into .*mnist", capsys.readouterr().err)
    (tmp_path / "served/down").unlink()
    assert main.run(command) == 0
    assert {path.name for path in (tmp_path / "data/mnist").iterdir()} == set(names)


@pytest.mark.parametrize("dataset", ["adult", "diabetes130", "sentiment"])
def test_the_uci_checksums_are_those_of_the_real_files(shared_data, dataset):
    (download,) = DATASETS[dataset].downloads
    for name, checksum in download.checksums.items():
        (path,) = (shared_data / download.subfolder).glob(f"{name}*")
        assert (
            sha256(
                gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            )
            == checksum
        )


@pytest.mark.parametrize("name", ["cifar10", "cifar10_c", "mnist", "fashion_mnist"])
def test_the_other_checksums_are_those_that_tfds_records(name):
    from importlib.resources import files

    recorded = "".join(
        p.read_text()
        for p in (files("tensorflow_datasets") / "url_checksums").iterdir()
        if re.match("cifar|.*mnist", p.name)
    )
    assert DATASETS[name].downloads
    for download in DATASETS[name].downloads:
        (checksum,) = download.checksums.values()
        assert re.search(rf"{re.escape(download.url)}\s\d+\s{checksum}", recorded)
