import shutil

import pytest

from longreach_engine import StartupError
from longreach_engine.model.checkpoint.source import open_checkpoint
from support.gguf_files import assert_runs_as_the_original, rewrite, sample
from support.hub import serving_hub

SINGLE_FILES = ("Tiny-Q4_K_M", "Tiny-Q4_K", "tiny.iq4_xs", "Tiny-UD-Q5_K_XL", "Tiny-BF16", "Tiny-F16")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as served:
        source = sample("llama", tmp_path)
        (served.repository / "Q8_0").mkdir(parents=True)
        for name in (*SINGLE_FILES, "mmproj-F16"):
            (served.repository / f"{name}.gguf").write_bytes(source.read_bytes() + name.encode())
        rewrite(source, served.repository / "Q8_0/Tiny-Q8_0.gguf", split_max_tensors=12)
        yield served


@pytest.mark.parametrize(
    ("quant", "name"),
    [
        *zip(("q4_k_m", "Q4_K", "IQ4_XS", "Q5_K_XL", "BF16", "F16"), SINGLE_FILES, strict=True),
        ("Tiny-Q4_K.gguf", "Tiny-Q4_K"),
        ("UD-Q5_K_XL", "Tiny-UD-Q5_K_XL"),
    ],
)
def test_only_the_file_after_the_colon_is_fetched(hub, quant, name):
    open_checkpoint(f"owner/model:{quant}")
    assert hub.fetched == [f"{name}.gguf"]


def test_a_split_file_is_fetched_whole_and_then_runs_with_no_hub(hub):
    assert_runs_as_the_original("owner/model:Q8_0", "llama")
    assert sorted(hub.fetched) == [f"Q8_0/Tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    (hub.repository / "README.md").write_text("A later commit")
    open_checkpoint("owner/model:F16")
    hub.is_down = lambda path: True
    assert_runs_as_the_original("owner/model:Q8_0", "llama")
    with pytest.raises(StartupError, match="the hub did not supply it"):
        open_checkpoint("owner/model:BF16")


def test_a_choice_that_is_absent_or_ambiguous_gets_the_list(hub):
    with pytest.raises(StartupError, match=r"no file for 'Q2_K'.*: Q8_0, BF16, F16, Q4_K, Q4_K_M, UD-Q5"):
        open_checkpoint("owner/model:Q2_K")
    with pytest.raises(StartupError, match="as in owner/model:Q4_K_M"):
        open_checkpoint("owner/model")
    shutil.copy(hub.repository / "Tiny-F16.gguf", hub.repository / "Other-F16.gguf")
    with pytest.raises(StartupError, match=r"several files.*: Other-F16.gguf, Tiny-F16.gguf"):
        open_checkpoint("owner/model:F16")
    assert not hub.fetched


@pytest.mark.parametrize(("quant", "name"), [("Q6_K", "Tiny-imatrix-Q6_K"), ("FP16", "tiny-fp16")])
def test_other_ways_of_naming_a_file_are_found(hub, quant, name):
    (hub.repository / f"{name}.gguf").write_bytes((hub.repository / "Tiny-Q4_K.gguf").read_bytes() + b"!")
    open_checkpoint(f"owner/model:{quant}")
    assert hub.fetched == [f"{name}.gguf"]
