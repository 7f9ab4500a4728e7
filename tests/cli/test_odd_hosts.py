"""The command works, or says what is wrong, with no home, no stderr, an ASCII stdout or little address space."""

import errno
import os
import pwd
import resource
import subprocess
import sys

import pytest

from neuron_loader import InputError, ResourceError, list_cache, verify
from neuron_loader.errors import explaining_os_errors
from tests.support.checkpoints import prepare, save


def run(line, folder, out):
    command = [sys.executable, "-m", "neuron_loader", save(folder / "source"), "--out", out, "--compile", "skip"]
    return subprocess.run(["sh", "-c", line, "sh", *command], capture_output=True)


@pytest.mark.parametrize("line", ['exec "$@" 2>&-', 'PYTHONIOENCODING=ascii exec "$@" 2>/dev/full'])
def test_the_path_is_still_all_of_stdout(line, tmp_path):
    done = run(line, tmp_path, tmp_path / "é")
    assert (done.returncode, done.stdout) == (0, os.fsencode(tmp_path / "é") + b"\n") and verify(tmp_path / "é").ok


def test_too_little_address_space_is_named(tmp_path):
    done = run('ulimit -v 60000; exec "$@"', tmp_path, tmp_path / "out")
    assert done.returncode == 3 and b"ulimit -v" in done.stderr


@pytest.mark.parametrize(
    "error", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory"), RuntimeError("can't start new thread")]
)
def test_each_way_of_running_out_of_it(error, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda which: (256 << 20, 256 << 20))
    with pytest.raises(ResourceError, match="256 MiB"), explaining_os_errors():
        raise error


def test_with_no_home_only_the_cache_is_refused(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "NEURON_LOADER_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    source = save(tmp_path / "source")
    assert verify(prepare(source, out=tmp_path / "out"), source).ok
    for call in (lambda: prepare(source), list_cache):
        with pytest.raises(InputError, match=r"HOME is not set.*\n.*NEURON_LOADER_CACHE"):
            call()
