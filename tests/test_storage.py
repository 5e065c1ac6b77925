import errno
import fcntl
import os
import shutil

import pytest

from dpshift.storage import files


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_killed_job_s_lock_stops_no_other_host(code, tmp_path, monkeypatch):
    def missing(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", missing)
    (first := tmp_path / "first").mkdir()
    with pytest.warns(UserWarning, match="has no locks"), files.locked(first / "model"):
        killed = shutil.copytree(first, tmp_path / "killed")  # while its holder seems alive
    with pytest.warns(UserWarning, match="has no locks"), files.locked(killed / "model"):
        files.write_text(killed / "model", "resumed")
    assert (killed / "model").read_text() == "resumed"
