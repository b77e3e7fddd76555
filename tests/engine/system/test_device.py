import errno
import os

import pytest
import torch

from longreach_engine import EngineConfig, StartupError
from longreach_engine.system.device import choose_device

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040).\nPlease update it."


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def choose(root, **settings):
    return choose_device(EngineConfig("model", **settings), root)


@pytest.fixture(autouse=True)
def torch_without_cuda(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)


@pytest.fixture
def with_card(tmp_path):
    return touch(tmp_path, "dev/nvidiactl", "dev/nvidia3")


@pytest.mark.parametrize("files", [["dev/nvidia0"], ["dev/dxg", "usr/lib/wsl/lib/libcuda.so.1"]])
@pytest.mark.parametrize("visible", ["0", "1,2", "GPU-8932f937"])
def test_a_card_with_a_cpu_build_of_torch_stops_unless_the_cpu_is_chosen(
    tmp_path, monkeypatch, files, visible
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(StartupError, match=r"built without CUDA.*--device cpu"):
        choose(touch(tmp_path, *files))
    assert choose(tmp_path, device="cpu") == choose(tmp_path, kernels="numba") == "cpu"


def test_an_old_driver_is_named_in_its_own_words(with_card, monkeypatch):
    def init():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(StartupError, match=r"CUDA 13\.0.*too old \(found version 12040\)\. Please"):
        choose(with_card)


def test_a_card_older_than_ampere_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    with pytest.raises(StartupError, match="Tesla T4 is older than Ampere"):
        choose(tmp_path)


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles"])
def test_a_job_that_hides_every_gpu_runs_on_the_cpu(with_card, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert choose(with_card) == "cpu"


def test_a_container_that_was_given_no_gpu_runs_on_the_cpu(tmp_path):
    host_files = "proc/driver/nvidia/gpus/0000:01:00.0/information", "sys/module/nvidia/version"
    assert choose(touch(tmp_path, *host_files, "dev/nvidiactl", "dev/dxg")) == "cpu"


def test_a_card_that_a_cgroup_withholds_is_passed_over_but_not_one_with_wrong_permissions(
    with_card, monkeypatch
):
    def deny(*arguments):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", deny)
        code = errno.EPERM
        assert choose(with_card) == "cpu"
        code = errno.EACCES
        with pytest.raises(StartupError):
            choose(with_card)
