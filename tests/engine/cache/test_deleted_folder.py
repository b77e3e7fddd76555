"""The disk level's folder, or its files, deleted while the server runs."""

import os
import shutil
import stat

import pytest

from longreach_engine.cache import disk
from longreach_engine.worker import loop
from support.in_process import serving_in_process
from support.models import token_ids
from support.serving import eventually

TOKENS, DATA = bytes(4), memoryview(b"kv")
SIZE = disk.entry_size(len(DATA), 1)
FIRST, SECOND = "a" * 64, "b" * 64


def names(folder):
    return [path.name for path in (folder / "v1").iterdir()]


@pytest.fixture
def level(tmp_path):
    level = disk.DiskLevel(tmp_path / "cache", 10 * SIZE, SIZE)
    level.put(FIRST, TOKENS, DATA)
    return level


@pytest.mark.parametrize("fault", ["deleted", "moved", "replaced"])
def test_the_next_write_makes_the_folder_again_and_locks_it(level, tmp_path, fault):
    folder = tmp_path / "cache"
    if fault == "moved":
        folder.rename(tmp_path / "elsewhere")
    else:
        shutil.rmtree(folder)
    if fault == "replaced":
        (folder / "v1").mkdir(0o755, parents=True)
    level.put(SECOND, TOKENS, DATA)
    assert (FIRST in level, level.get(SECOND, TOKENS), level.size) == (False, DATA, SIZE)
    assert stat.S_IMODE((folder / "v1").stat().st_mode) == 0o700
    disk.DiskLevel(folder, 10 * SIZE, SIZE).put(FIRST, TOKENS, DATA)  # a second server may only read
    assert names(folder) == [SECOND]


def test_a_folder_that_another_user_puts_in_its_place_is_not_used(level, tmp_path, monkeypatch):
    (tmp_path / "cache").rename(tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "cache")
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert level.get(FIRST, TOKENS) is None
    level.put(SECOND, TOKENS, DATA)
    assert (level.size, names(tmp_path / "cache")) == (0, [FIRST])


def test_a_deleted_entry_is_forgotten_when_it_is_next_used(level, tmp_path):
    (tmp_path / "cache/v1" / FIRST).unlink()
    level.touch([FIRST])
    assert (FIRST in level, level.size) == (False, 0)


def test_a_folder_that_cannot_be_made_at_first_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_RETRY_SECONDS", 0)
    (tmp_path / "cache").touch()
    level = disk.DiskLevel(tmp_path / "cache", 10 * SIZE, SIZE)
    (tmp_path / "cache").unlink()
    level.put(FIRST, TOKENS, DATA)
    assert level.get(FIRST, TOKENS) == DATA


@pytest.mark.parametrize("whole_folder", [True, False])
def test_the_gauge_of_an_idle_server_follows_the_folder(tiny, tmp_path, monkeypatch, whole_folder):
    monkeypatch.setattr(loop, "_REFRESH_SECONDS", 0.01)
    folder = tmp_path / "cache/v1"
    with serving_in_process(tiny, cache_dir=str(folder.parent)) as server:

        def gauge():
            return server.metric("longreach_cache_bytes", level="disk")

        def fill():
            assert server.complete(token_ids(140), max_tokens=1).status_code == 200
            eventually(lambda: len(list(folder.glob("?" * 64))) == 2)
            eventually(lambda: gauge() == sum(path.stat().st_size for path in folder.iterdir()))

        fill()
        for path in folder.iterdir():
            path.unlink()
        if whole_folder:
            folder.rmdir()
        eventually(lambda: gauge() == 0 and folder.is_dir())
        fill()
