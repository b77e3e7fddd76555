"""Which of a checkpoint's files are read, and which are fetched from the hub."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from longreach_engine import EngineConfig, StartupError
from longreach_engine.config import CheckpointInfo
from longreach_engine.model.checkpoint.download import (
    download_adapter,
    download_config_files,
    download_weights,
)
from longreach_engine.startup.core import load_core
from support.driving import TEST_DEFAULTS, Driver
from support.hub import Hub, serving_hub
from support.models import assert_matches_transformers, edit_config, token_ids, write_model

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


@pytest.fixture
def hub(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Hub]:
    with serving_hub(tmp_path, monkeypatch) as served:
        yield served


def go_silent(hub: Hub, monkeypatch: pytest.MonkeyPatch) -> None:
    hub.is_silent = lambda path: True
    monkeypatch.setattr("longreach_engine.model.checkpoint.hub._UPDATE_CHECK_SECONDS", 0.01)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.01)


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


def test_timeouts_that_are_too_long_for_a_socket_still_download(
    hub: Hub, monkeypatch: pytest.MonkeyPatch
) -> None:
    write_model(hub.repository)
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(huggingface_hub.constants, name, 10**9)
    (weights,) = download_weights("owner/model", download_config_files("owner/model"))
    assert weights.read_bytes() == (hub.repository / SINGLE).read_bytes()


def test_stale_shards_on_the_hub_are_not_downloaded(tiny: Path, hub: Hub) -> None:
    write_stale_shards_beside(tiny, hub.repository)
    assert_runs_as_in_transformers("owner/model", hub.repository)
    assert hub.fetched_weights() == [SINGLE]


def test_shards_are_downloaded_and_then_load_from_the_cache_if_the_hub_never_answers(
    hub: Hub, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    write_model(hub.repository, max_shard_size="200KB")
    with caplog.at_level("INFO", "longreach_engine"):
        assert_runs_as_in_transformers("owner/model", hub.repository)
    assert "Downloading" in caplog.text and "Downloaded model-00001" in caplog.text
    go_silent(hub, monkeypatch)
    assert_runs_as_in_transformers("owner/model", hub.repository)
    assert "Using the cached owner/model" in caplog.text


@pytest.mark.parametrize("cached", ["nothing", "the config"])
def test_a_hub_that_never_answers_gives_one_line_if_the_weights_are_not_cached(
    hub: Hub, monkeypatch: pytest.MonkeyPatch, cached: str
) -> None:
    write_model(hub.repository)
    if cached == "the config":
        download_config_files("owner/model")
    go_silent(hub, monkeypatch)
    with pytest.raises(StartupError, match=r"^owner/model .* the hub did not supply it \(.*timed out.*\.$"):
        Driver.load("owner/model")


def test_a_new_commit_is_taken_only_once_its_small_files_are_there(hub: Hub) -> None:
    write_model(hub.repository)
    first = download_config_files("owner/model")
    (hub.repository / "chat_template.jinja").write_text("new")
    hub.is_down = lambda path: path.endswith(".jinja")
    assert download_config_files("owner/model") == download_config_files("owner/model") == first
    hub.is_down = lambda path: False
    assert (download_config_files("owner/model") / "chat_template.jinja").read_text() == "new"


def fetch_weights() -> bytes:
    (path,) = download_weights("owner/model", download_config_files("owner/model"))
    return path.read_bytes()


def fetch_adapter() -> bytes:
    return (download_adapter("owner/model") / "adapter_model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("fetch", "config", "weights"),
    [
        (fetch_weights, "config.json", SINGLE),
        (fetch_adapter, "adapter_config.json", "adapter_model.safetensors"),
    ],
)
def test_an_offline_start_uses_the_last_commit_whose_weights_arrived(
    hub: Hub, monkeypatch: pytest.MonkeyPatch, fetch: Callable[[], bytes], config: str, weights: str
) -> None:
    def fetch_offline() -> bytes:
        with monkeypatch.context() as patch:
            patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
            return fetch()

    hub.repository.mkdir()
    (hub.repository / config).write_text("{}")
    (hub.repository / weights).write_text("old")
    assert fetch() == b"old"

    (hub.repository / weights).write_text("new")
    hub.is_down = lambda path: path.endswith(weights)
    with suppress(StartupError):
        fetch()
    assert fetch_offline() == b"old"

    hub.is_down = lambda path: False
    assert fetch() == fetch_offline() == b"new"


@pytest.mark.parametrize("expected", [SINGLE, "pytorch_model.bin"])
def test_a_pickle_is_downloaded_only_if_there_is_nothing_else(hub: Hub, expected: str) -> None:
    torch.save(load_file(write_model(hub.repository) / SINGLE), hub.repository / "pytorch_model.bin")
    if expected != SINGLE:
        (hub.repository / SINGLE).unlink()
    assert_runs_as_in_transformers("owner/model", hub.repository)
    assert hub.fetched_weights() == [expected]


@pytest.mark.parametrize("named", [INDEX, "tuned.safetensors"])
def test_the_weights_that_the_config_names_win(tiny: Path, hub: Hub, named: str) -> None:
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


def test_the_engine_alone_needs_no_tokenizer(hub: Hub) -> None:
    for path in write_model(hub.repository).glob("tokenizer*"):
        path.unlink()
    assert_runs_as_in_transformers("owner/model", hub.repository)


def test_the_client_hears_of_the_checkpoint_before_the_weights_download(hub: Hub) -> None:
    write_model(hub.repository)
    heard = []

    def listen(checkpoint: CheckpointInfo) -> None:
        heard.append(((checkpoint.folders[0] / "tokenizer.json").exists(), hub.fetched_weights()))

    load_core(EngineConfig("owner/model", **TEST_DEFAULTS), on_checkpoint=listen)
    assert heard == [(True, [])]
