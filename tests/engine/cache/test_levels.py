"""Reuse down to the token, and the cache's host and disk levels."""

import errno
import os
import random
import shutil
import stat
import threading
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from longreach_engine import StartupError
from longreach_engine.cache import disk, restore
from support.driving import BACKENDS, Driver
from support.models import assert_matches_transformers, edit_config, token_ids

PAGE_BYTES = 64 * 2 * 2 * 2 * 32 * 2  # of the tiny model in bfloat16
DOCUMENT = token_ids(220)

pytestmark = pytest.mark.slow  # only the Numba kernels give a cache hit the very same bits


def start(model, folder, **settings):
    return Driver.load(model, **{"dtype": "bfloat16", "cache_dir": str(folder)} | settings)


def ask(driver, prompt=DOCUMENT, **options):
    """The hits by level, and the reply, once all is saved."""
    outputs = driver.run(prompt, 3, **options)
    driver.core.cache.lower.flush(30)
    admission = [each for report in driver.reports for each in report.admissions][-1]
    return {level: count for level, count in admission.hits.items() if count}, [
        each.logprobs for each in outputs
    ]


def stop(driver):
    os.close(driver.core.cache.lower.levels[-1]._folder_fd)  # as the end of its process would


def entries(folder):
    return sorted((folder / "v1").iterdir(), key=lambda path: -path.stat().st_mtime_ns)


@pytest.fixture
def filled(tiny, tmp_path):
    """A folder that holds the document, and the reply to it."""
    driver = start(tiny, tmp_path / "cache")
    _, reply = ask(driver)
    stop(driver)
    return tmp_path / "cache", reply


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_prompt_reuses_another_up_to_the_very_token_where_it_leaves_it(tiny, backend):
    settings, tolerance = BACKENDS[backend]
    driver, text = Driver.load(tiny, **settings), token_ids(100)
    reply = [output.token for output in driver.run(text, 4)]
    for prompt, cached in [
        ([*text[:13], 0, 5], 13),
        ([*text[:70], 0], 70),
        (text, 99),
        ([*text, *reply, 5], 103),
    ]:
        outputs = driver.run(prompt, 1)
        assert outputs[0].cached_tokens == cached
        assert_matches_transformers(tiny, prompt, outputs, tolerance=tolerance)
    assert driver.run(text, 1, namespace=("other",))[0].cached_tokens == 0


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_prefix_outlives_a_restart_with_the_same_logprobs(tiny, tmp_path, backend, kv_dtype):
    settings = {"dtype": "float32", "kv_dtype": kv_dtype, "max_step_tokens": 64} | BACKENDS[backend][0]
    first = start(tiny, tmp_path, **settings)
    _, cold = ask(first, DOCUMENT[:70])
    stop(first)
    hits, warm = ask(start(tiny, tmp_path, **settings), DOCUMENT[:70])
    assert hits == {"disk": 64}
    assert [each.chosen for each in warm] == pytest.approx(
        [each.chosen for each in cold], abs=1e-5 * (backend != "numba")
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_int8_kv_stays_near_transformers(tiny, backend):
    outputs = Driver.load(tiny, kv_dtype="int8", **BACKENDS[backend][0]).run(DOCUMENT[:70], 3)
    assert_matches_transformers(tiny, DOCUMENT[:70], outputs, tolerance=0.2)


def test_the_host_level_lies_between_a_device_and_the_disk(tiny, tmp_path):
    settings = BACKENDS["triton"][0] | {"dtype": "float32", "max_context": 128, "kv_memory": 4 * PAGE_BYTES}
    driver = start(tiny, tmp_path, host_cache=4 * PAGE_BYTES, **settings)
    first, second, third = (token_ids(66, seed) for seed in range(3))
    found = [ask(driver, prompt) for prompt in (first, second, first, third, second)]
    assert [hits for hits, _ in found] == [{}, {}, {"host": 64}, {}, {"disk": 64}]
    assert found[2][1][-1].chosen == pytest.approx(found[0][1][-1].chosen, abs=1e-4)


def test_ten_times_more_documents_than_memory_holds_hit_on_a_second_pass(tiny, tmp_path):
    driver = start(tiny, tmp_path, kv_memory=16 * PAGE_BYTES)
    documents = [token_ids(14 * 64 + 10, seed) for seed in range(12)]
    cold, warm = ([ask(driver, document) for document in documents] for _ in range(2))
    assert [reply for _, reply in warm] == [reply for _, reply in cold]
    assert all(sum(hits.values()) == 14 * 64 for hits, _ in warm)


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_entry_is_a_logged_miss_and_is_written_anew(tiny, filled, caplog, seed):
    (folder, reply), rng = filled, random.Random(seed)
    path = entries(folder)[place := rng.randrange(3)]
    good = path.read_bytes()
    flipped = bytearray(good)
    flipped[rng.choice([rng.randrange(320), rng.randrange(len(good)), -1])] ^= 1 << rng.randrange(8)
    path.write_bytes(
        [good[:-1], good + b"\0", b"", entries(folder)[place - 1].read_bytes(), *[flipped] * 4][seed]
    )
    assert ask(start(tiny, folder)) == ({"disk": 64 * place} if place else {}, reply)
    assert "damaged" in caplog.text and path.read_bytes() == good


def test_entries_belong_to_the_models_content_and_settings_not_to_its_name(tiny, filled, tmp_path):
    def hits(model, **settings):
        return ask(start(model, filled[0], **settings))[0]

    holder, model = start(tiny, filled[0]), shutil.copytree(tiny, tmp_path / "renamed")
    assert hits(model) == {"disk": 192}
    for settings in ({"rope": "linear"}, {"rope_base": 500}, {"kv_dtype": "int8"}, {"kernels": "reference"}):
        assert hits(model, **settings) == {}
    tensors = load_file(tiny / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][0, 0] += 1
    save_file(tensors, model / "model.safetensors")
    assert hits(model) == {}
    edit_config(shutil.copytree(tiny, model, dirs_exist_ok=True), rms_norm_eps=0.01)
    assert hits(model) == {}
    stop(holder)


def test_entries_are_private_and_keep_namespaces_apart_without_storing_them(tiny, tmp_path):
    (tmp_path / "v1").mkdir(0o755)
    ask(first := start(tiny, tmp_path), namespace=("secret-key", "pepper"))
    stop(first)
    assert {stat.S_IMODE(path.stat().st_mode) for path in [tmp_path / "v1", *entries(tmp_path)]} == {
        0o700,
        0o600,
    }
    assert not any(
        word in path.read_bytes() for path in entries(tmp_path) for word in (b"secret-key", b"pepper")
    )
    second = start(tiny, tmp_path)
    spaces = [("secret-keypepper",), ("secret-key",), ("secret-key", "pepper")]
    assert [ask(second, namespace=space)[0] for space in spaces] == [{}, {}, {"disk": 192}]


def test_the_folder_keeps_to_its_size_losing_old_tails_first_and_nothing_else(tiny, tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/notes").write_text("mine")
    size, others = 7 * (PAGE_BYTES + 336), [token_ids(220, seed) for seed in (1, 2)]
    for prompt in (DOCUMENT, others[0], DOCUMENT, others[1]):  # the order survives restarts
        ask(driver := start(tiny, tmp_path, cache_size=size), prompt)
        stop(driver)
    assert sum(path.stat().st_size for path in entries(tmp_path)) == size + len("mine")
    driver = start(tiny, tmp_path, cache_size=size)
    assert [ask(driver, prompt)[0] for prompt in (DOCUMENT, others[0])] == [{"disk": 192}, {"disk": 64}]


def test_a_text_larger_than_the_folder_keeps_its_beginning(tiny, tmp_path):
    ask(driver := start(tiny, tmp_path, cache_size=3 * PAGE_BYTES))
    stop(driver)
    assert ask(start(tiny, tmp_path))[0] == {"disk": 128}


def test_a_disk_that_takes_no_writes_is_reported_once_and_still_read(tiny, filled, monkeypatch, caplog):
    fault = errno.EROFS

    def refuse(*_):
        raise OSError(fault, os.strerror(fault))

    monkeypatch.setattr(disk, "_RETRY_SECONDS", 600)
    monkeypatch.setattr(disk, "_open_private", refuse)
    driver = start(tiny, filled[0])
    assert ask(driver) == ({"disk": 192}, filled[1])
    assert len(ask(driver, token_ids(300, 1))[1]) == 3
    monkeypatch.setattr(driver.core.cache.lower.storage, "read", (read := []).append)
    ask(driver, token_ids(300, 2))
    assert read == []
    assert caplog.text.count(os.strerror(fault)) == 1


def test_a_full_disk_goes_on_with_what_it_holds(tiny, filled, monkeypatch, caplog):
    def within_three_entries(path, flags, opener=disk._open_private):
        if len(entries(filled[0])) >= 3:
            raise OSError(errno.ENOSPC, "No space left")
        return opener(path, flags)

    monkeypatch.setattr(disk, "_RETRY_SECONDS", 600)
    monkeypatch.setattr(disk, "_open_private", within_three_entries)
    ask(driver := start(tiny, filled[0]), token_ids(600, 1))
    ask(driver, token_ids(600, 1))
    stop(driver)
    assert caplog.text.count("No space left") == 1
    assert ask(start(tiny, filled[0]), token_ids(600, 1))[0] == {"disk": 192}


def test_a_read_that_hangs_is_given_up(tiny, filled, monkeypatch):
    let_go = threading.Event()
    monkeypatch.setattr(restore, "_STALL_SECONDS", 0.05)
    monkeypatch.setattr(disk.DiskLevel, "get", lambda *_: let_go.wait(60) and None)
    assert ask(start(tiny, filled[0])) == ({}, filled[1])
    let_go.set()


def test_a_folder_that_cannot_be_made_harms_no_request(tiny, filled, caplog, tmp_path):
    """Start-up checks only the folder that was given, and not the one inside it."""
    (tmp_path / "v1").touch()
    assert ask(start(tiny, tmp_path)) == ({}, filled[1])
    assert "File exists" in caplog.text


def test_a_second_server_reads_the_folder_and_writes_once_the_first_has_gone(
    tiny, filled, caplog, monkeypatch
):
    monkeypatch.setattr(disk, "_RETRY_SECONDS", 0)
    folder, reply = filled
    first, second = start(tiny, folder), start(tiny, folder)
    assert ask(second) == ({"disk": 192}, reply)
    ask(second, token_ids(70, 1))
    assert len(entries(folder)) == 3 and "another server" in caplog.text
    stop(first)
    ask(second, token_ids(70, 2))
    assert len(entries(folder)) == 4


def test_a_slow_disk_stalls_no_decode_and_an_aborted_restore_writes_nothing(tiny, filled, monkeypatch):
    driver = start(tiny, filled[0], kv_memory=5 * PAGE_BYTES, max_context=None)
    let_go = threading.Event()
    get = disk.DiskLevel.get
    other = token_ids(150, 1)
    expected = [each.logprobs for each in Driver.load(tiny, dtype="bfloat16").run(other, 30)]
    monkeypatch.setattr(disk.DiskLevel, "get", lambda *arguments: let_go.wait(30) and get(*arguments))
    waiting, chatty = driver.add(DOCUMENT), driver.add([5], 10)
    for _ in range(10):
        driver.step()
    assert (len(driver.outputs[chatty]), driver.outputs[waiting]) == (10, [])
    loading = driver.core.scheduler._sequences[waiting].restore
    driver.core.scheduler.remove(waiting)
    heir = driver.add(other, 30)  # it takes the same pages
    while not driver.outputs[heir]:
        driver.step()
    let_go.set()
    loading.wait(30)
    driver.finish()
    assert [each.logprobs for each in driver.outputs[heir]] == expected


def test_a_page_that_is_evicted_before_it_is_saved_is_not_saved(tiny, tmp_path):
    driver, let_go = start(tiny, tmp_path, kv_memory=4 * PAGE_BYTES, max_context=None), threading.Event()
    driver.core.cache.lower._save_thread.submit(let_go.wait, 30)
    cold = driver.run(DOCUMENT, 3)
    driver.run(token_ids(220, 1), 3)
    let_go.set()
    driver.core.cache.lower.flush(30)
    assert ask(driver) == ({}, [each.logprobs for each in cold])


def test_entries_of_format_1_still_hit(tmp_path):
    """The model and the entries in `stored` are never made again: they stand for users' own."""
    stored = Path(__file__).parents[1] / "stored"
    prompt, folder = list(range(3, 73)), shutil.copytree(stored / "cache", tmp_path / "cache")
    for backend, (settings, _) in BACKENDS.items():
        for kv_dtype in ("auto", "int8"):
            driver = start(stored / "model", folder, **{"dtype": "float32", "kv_dtype": kv_dtype} | settings)
            outputs = driver.run(prompt, 1)
            assert outputs[0].cached_tokens == 64, (backend, kv_dtype)
            assert_matches_transformers(stored / "model", prompt, outputs, tolerance=0.05)


def test_entries_of_int8_weights_with_bfloat16_activations_still_hit(tmp_path):
    """Earlier versions wrote them. Their KV is of the same weights, and no less exact."""
    stored = Path(__file__).parents[1] / "stored"
    prompt, folder = list(range(3, 73)), shutil.copytree(stored / "int8_cache", tmp_path / "cache")
    hit = start(stored / "model", folder, quantize="int8").run(prompt, 1)
    assert hit[0].cached_tokens == 64
    assert_matches_transformers(stored / "model", prompt, hit, tolerance=0.1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"cache_size": 2**30}, "needs --cache-dir"),
        ({"host_cache": 2**30}, "offloads KV from a GPU"),
        ({"cache_dir": "x", "cache_size": 9}, "hold a page"),
    ],
)
def test_levels_that_cannot_work_are_refused(tiny, settings, cause):
    with pytest.raises(StartupError, match=cause):
        Driver.load(tiny, **settings)
