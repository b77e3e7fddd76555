"""The disk cache of compiled kernels is only an aid: no fault of it stops a kernel from running."""

import errno
import os
import tempfile
from pathlib import Path

import pytest
from numba.core.caching import IndexDataCacheFile

from longreach_engine.kernels.cpu import compiler

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::numba.NumbaPerformanceWarning")]


def double(number):
    return 2 * number


def failing_with(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_FOLDER", str(tmp_path / "kernels"))
    monkeypatch.setattr(compiler, "_warned", set(), raising=False)
    return tmp_path / "kernels"


def is_loaded_from_disk():
    compiled = compiler.kernel(double)
    assert compiled(21) == 42
    return bool(compiled.stats.cache_hits)


def test_a_kernel_is_compiled_once():
    assert [is_loaded_from_disk(), is_loaded_from_disk()] == [False, True]


def test_with_nowhere_to_write_kernels_compile_and_one_line_says_so(monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "TemporaryFile", failing_with(errno.EROFS))  # modes do not stop root
    assert [is_loaded_from_disk(), is_loaded_from_disk()] == [False, False]
    (line,) = caplog.messages
    assert os.strerror(errno.EROFS) in line and "NUMBA_CACHE_DIR" in line


def test_kernels_are_never_cached_beside_their_sources_where_they_could_go_stale(folder):
    folder.touch()
    assert compiler.kernel(double).stats.cache_path is None


def test_a_full_disk_stops_no_kernel(monkeypatch, caplog):
    monkeypatch.setattr(IndexDataCacheFile, "save", failing_with(errno.ENOSPC))
    assert not is_loaded_from_disk()
    assert os.strerror(errno.ENOSPC) in caplog.text


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_file_is_replaced(folder, pattern):
    is_loaded_from_disk()
    next(folder.rglob(pattern)).write_bytes(b"")
    assert [is_loaded_from_disk(), is_loaded_from_disk()] == [False, True]


def test_kernels_compile_for_a_user_without_a_home(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(compiler.numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # as when it finds no home
    monkeypatch.setattr(compiler, "CACHE_FOLDER", compiler._cache_folder())
    assert not is_loaded_from_disk() and not Path("~").exists()
