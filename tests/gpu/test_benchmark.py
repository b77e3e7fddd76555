import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.slow

SCRIPT = str(Path(__file__).parents[2] / "benchmarks" / "gpu.py")
RUN_WITHOUT_SERVER_PACKAGES = """
import runpy, sys
sys.modules.update(fastapi=None, pydantic=None)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def benchmark(monkeypatch):
    """The script's globals, at the toy's size."""
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--toy"])
    monkeypatch.setattr(sys, "path", sys.path[:])
    return SimpleNamespace(**runpy.run_path(SCRIPT))


def test_the_gpu_benchmark_runs_as_a_toy_with_no_network_fastapi_or_pydantic():
    result = subprocess.run(
        [sys.executable, "-c", RUN_WITHOUT_SERVER_PACKAGES, SCRIPT, "--toy", "--in-process"],
        env=os.environ | {"TRITON_INTERPRET": "1", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.splitlines()) == 32
    assert result.stdout.count("Logprob error") == 6


@pytest.mark.skipif(torch.cuda.is_available(), reason="the toy needs Triton's interpreter")
def test_an_engine_with_wrong_logprobs_is_not_timed(benchmark, monkeypatch, capsys):
    run = benchmark.Engine.run

    def run_with_replies_swapped(*arguments, **options):
        result = run(*arguments, **options)
        return result._replace(replies=result.replies[::-1])

    monkeypatch.setattr(benchmark.Engine, "run", run_with_replies_swapped)
    table = benchmark.Table()
    benchmark.run_section("int8", table)
    (row,) = capsys.readouterr().out.splitlines()
    assert table.failed and "FAILED" in row and "mean logprob error" in row


def test_the_row_after_one_that_raises_still_runs(benchmark, capsys):
    table = benchmark.Table()
    for divisor in (0, 2):
        with table.row("Halving", "3") as report:
            report(str(6 // divisor))
    failed, passed = capsys.readouterr().out.splitlines()
    assert table.failed and "FAILED: ZeroDivisionError" in failed and passed == "| Halving | 3 | 3 |"


def test_sections_that_hang_or_crash_are_reported_and_all_end_by_the_deadline(benchmark, monkeypatch, capsys):
    clock, outcomes = [0], iter([None, -11, 1, benchmark.ROW_FAILED, 0, 0, None])

    def run(command, env, timeout):
        if (status := next(outcomes)) is None:
            clock[0] += timeout
            raise subprocess.TimeoutExpired(command, timeout)
        return subprocess.CompletedProcess(command, status)

    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", run)
        patch.setattr(benchmark.time, "monotonic", lambda: clock[0])
        benchmark.run_in_processes(list(benchmark.SECTIONS), benchmark.Table())
    causes = [row.partition("FAILED: ")[2] for row in capsys.readouterr().out.splitlines()[2:]]
    assert [cause.split()[1] for cause in causes] == ["ran", "11", "exited", "ran"]
    assert clock[0] == pytest.approx(benchmark.TOTAL_SECONDS) and clock[0] < 8 * 60
