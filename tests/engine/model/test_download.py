"""Which of a checkpoint's files are read, and which are fetched from the hub."""

import shutil
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import pytest

from longreach_engine import StartupError
from support.driving import Driver
from support.models import assert_matches_transformers, edit_config, token_ids, write_model

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


class FakeHub:
    """One repository, from which `snapshot_download` copies files."""

    def __init__(self, root: Path) -> None:
        self.repository, self.snapshot, self.online = root / "repository", root / "snapshot", True
        self.snapshot.mkdir()

    def snapshot_download(self, model: str, revision: str | None, allow_patterns: list[str]) -> str:
        if not self.online and revision:
            raise OSError("offline")
        for path in self.repository.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, self.snapshot)
        return str(self.snapshot)

    def fetched_weights(self) -> list[str]:
        return sorted(path.name for path in self.snapshot.glob("*.safetensors"))


@pytest.fixture
def hub(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> FakeHub:
    fake = FakeHub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake.snapshot_download)
    return fake


def write_stale_shards_beside(model: Path, folder: Path) -> Path:
    write_model(folder, max_shard_size="200KB", initializer_range=0.05)
    shutil.copy(model / SINGLE, folder)
    return folder


def assert_runs_as_in_transformers(model: Path | str, folder: Path) -> None:
    assert_matches_transformers(folder, token_ids(20), Driver.load(model).run(token_ids(20)))


@pytest.mark.parametrize("left_over", ["the index", "a broken index", "the index and its shards"])
def test_a_single_file_wins_over_a_stale_index(tiny: Path, tmp_path: Path, left_over: str) -> None:
    folder = write_stale_shards_beside(tiny, tmp_path)
    if left_over == "the index":
        for shard in folder.glob("model-*"):
            shard.unlink()
    elif left_over == "a broken index":
        (folder / INDEX).write_text("{")
    assert_runs_as_in_transformers(folder, folder)


def test_stale_shards_on_the_hub_are_not_downloaded(tiny: Path, hub: FakeHub) -> None:
    write_stale_shards_beside(tiny, hub.repository)
    assert_runs_as_in_transformers("owner/model", hub.repository)
    assert hub.fetched_weights() == [SINGLE]


def test_shards_are_downloaded_and_then_load_offline(hub: FakeHub) -> None:
    write_model(hub.repository, max_shard_size="200KB")
    assert_runs_as_in_transformers("owner/model", hub.repository)
    hub.online = False
    assert_runs_as_in_transformers("owner/model", hub.repository)


@pytest.mark.parametrize("named", [INDEX, "tuned.safetensors"])
def test_the_weights_that_the_config_names_win(tiny: Path, hub: FakeHub, named: str) -> None:
    folder = write_stale_shards_beside(tiny, hub.repository)
    other = write_model(folder.parent / "other", initializer_range=0.1)
    shutil.copy(other / SINGLE, folder / "tuned.safetensors")
    edit_config(folder, transformers_weights=named)
    assert_runs_as_in_transformers(folder, folder)
    assert_runs_as_in_transformers("owner/model", folder)
    assert SINGLE not in hub.fetched_weights()


@pytest.mark.parametrize("named", ["../model.safetensors", "pytorch_model.bin", 3])
def test_the_config_may_name_only_safetensors_in_its_folder(tmp_path: Path, named: str | int) -> None:
    edit_config(write_model(tmp_path), transformers_weights=named)
    with pytest.raises(StartupError, match="transformers_weights"):
        Driver.load(tmp_path)


def test_a_missing_shard_is_named(tmp_path: Path) -> None:
    shard = min(write_model(tmp_path, max_shard_size="200KB").glob("model-*"))
    shard.unlink()
    with pytest.raises(StartupError, match=shard.name):
        Driver.load(tmp_path)


def test_the_engine_alone_needs_no_tokenizer(hub: FakeHub) -> None:
    for path in write_model(hub.repository).glob("tokenizer*"):
        path.unlink()
    assert_runs_as_in_transformers("owner/model", hub.repository)


def test_a_required_tokenizer_is_missed_before_the_weights_download(hub: FakeHub) -> None:
    (write_model(hub.repository) / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"owner/model has no tokenizer\.json"):
        Driver.load("owner/model", require_tokenizer=True)
    assert not hub.fetched_weights()


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"])
def test_a_cut_tokenizer_file_is_named_before_the_weights_download(hub: FakeHub, name: str) -> None:
    (write_model(hub.repository) / name).write_text('{"version": ')
    with pytest.raises(StartupError, match=name):
        Driver.load("owner/model", require_tokenizer=True)
    assert not hub.fetched_weights()
