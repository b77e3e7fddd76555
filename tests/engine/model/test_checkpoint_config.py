"""Settings of `config.json` that transformers loses or ignores."""

import json
import os
from pathlib import Path
from typing import Any

import pytest

from longreach_engine import EngineConfig, StartupError
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.startup.model import load_model
from longreach_engine.system.process_groups import SINGLE_RANK
from support.driving import TEST_DEFAULTS, Driver
from support.models import (
    EACH_FAMILY,
    WINDOW,
    assert_matches_transformers,
    edit_config,
    token_ids,
    write_model,
)

type Settings = dict[str, Any]

LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": WINDOW // 4}
LONGROPE = {"type": "longrope", "long_factor": [2.0] * 6, "short_factor": [2.0] * 6}


def plain_rope(theta: float) -> Settings:
    return {"rope_type": "default", "rope_theta": theta}


def digest(folder: Path, **settings: Any) -> str:
    """What the checkpoint adds to the disk cache's key, besides its `config.json`."""
    config = EngineConfig(str(folder), cache_dir=os.fspath(folder / "kv"), **TEST_DEFAULTS | settings)
    return load_model(config, SINGLE_RANK).weights_digest


@pytest.mark.parametrize(
    ("family", "scaling"), [("llama", LINEAR), ("qwen3", YARN), ("smollm3", YARN), ("phi3", LONGROPE)]
)
def test_rope_scaling_added_by_hand_keeps_the_saved_settings(
    tmp_path: Path, family: str, scaling: Settings
) -> None:
    folder = write_model(tmp_path, family=family, rope_parameters=plain_rope(5e5))
    saved = json.loads((folder / "config.json").read_text())
    saved.pop("partial_rotary_factor", None)  # leave it in `rope_parameters` alone
    if family == "phi3":
        saved["original_max_position_embeddings"] = WINDOW
    (folder / "config.json").write_text(json.dumps(saved | {"rope_scaling": scaling}))
    outputs = Driver.load(folder).run(token_ids(40))

    merged = saved["rope_parameters"] | scaling | {"rope_type": scaling.get("type", "linear")}
    (folder / "config.json").write_text(json.dumps(saved | {"rope_parameters": merged}))
    assert_matches_transformers(folder, token_ids(40), outputs)


def test_gemma_takes_rope_scaling_in_the_older_spelling(tmp_path: Path) -> None:
    folder = write_model(tmp_path, family="gemma3_text")
    edit_config(folder, rope_scaling={"type": "linear", "factor": 2.0})
    outputs = Driver.load(folder).run(token_ids(40))
    edit_config(folder, rope_scaling=LINEAR)
    assert_matches_transformers(folder, token_ids(40), outputs)


@pytest.mark.parametrize(
    "changes", [{"rope_scaling": LINEAR | {"rope_theta": 7e4}}, {"rope_scaling": LINEAR, "rope_theta": 7e4}]
)
def test_a_rope_theta_added_with_the_scaling_wins_as_in_transformers(
    tmp_path: Path, changes: Settings
) -> None:
    folder = write_model(tmp_path, rope_parameters=plain_rope(5e5))
    edit_config(folder, **changes)
    assert read_model_config(folder).rope_configs[0].base == 7e4
    assert_matches_transformers(folder, token_ids(40), Driver.load(folder).run(token_ids(40)))


@pytest.mark.parametrize(
    ("theta", "scaling", "rope_base", "corrected"),
    [
        (5e5, LINEAR, None, True),
        (1e4, LINEAR, None, False),
        (5e5, None, None, False),
        (5e5, LINEAR, 3e4, False),
    ],
)
def test_the_disk_caches_key_changes_only_where_a_setting_would_have_been_lost(
    tmp_path: Path, theta: float, scaling: Settings | None, rope_base: float | None, corrected: bool
) -> None:
    folder = write_model(tmp_path, rope_parameters=plain_rope(theta))
    before = digest(folder, rope_base=rope_base)
    edit_config(folder, rope_scaling=scaling)
    assert (digest(folder, rope_base=rope_base) != before) == corrected


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize(
    "dual_chunk", [{"chunk_size": 128, "original_max_position_embeddings": 64}, {"chunk_size": 64}]
)
def test_dual_chunk_attention_leaves_the_window_of_plain_attention(
    tmp_path: Path, family: str, dual_chunk: Settings
) -> None:
    folder = write_model(tmp_path, family=family, max_position_embeddings=1_010_000)
    before = digest(folder)
    edit_config(folder, dual_chunk_attention_config=dual_chunk | {"local_size": 8})
    driver = Driver.load(folder, max_context=None)
    assert (driver.core.info.tiers.window, driver.core.info.limit) == (64, 128)
    assert read_model_config(folder).rope_configs[0].original_window == 64
    assert_matches_transformers(folder, token_ids(60), driver.run(token_ids(60)), window=64)
    assert digest(folder) != before


@pytest.mark.parametrize("dual_chunk", [None, {}, {"original_max_position_embeddings": 2 * WINDOW}])
def test_dual_chunk_attention_that_extends_nothing_changes_nothing(
    tmp_path: Path, dual_chunk: Settings | None
) -> None:
    folder = write_model(tmp_path)
    before = digest(folder)
    edit_config(folder, dual_chunk_attention_config=dual_chunk)
    assert read_model_config(folder).rope_configs[0].window == WINDOW
    assert digest(folder) == before


def test_yarn_still_extends_the_window_beside_dual_chunk_attention(tmp_path: Path) -> None:
    folder = write_model(tmp_path, max_position_embeddings=1_010_000)
    edit_config(folder, dual_chunk_attention_config={"chunk_size": 64}, rope_scaling=YARN)
    assert read_model_config(folder).rope_configs[0].window == WINDOW


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_setting_that_transformers_acts_on_in_every_family_is_refused_by_name(
    tmp_path: Path, family: str
) -> None:
    saved = (write_model(tmp_path, family=family) / "config.json").read_text()
    for name, value in {
        "attention_chunk_size": 64,
        "kv_sharing_modes": ["none", "shared"],
        "per_layer_config": {"1": {"rms_norm_eps": 0.1}},
        "is_causal": False,
        "dual_chunk_attention_config": {"local_size": 8},
    }.items():
        (tmp_path / "config.json").write_text(saved)
        edit_config(tmp_path, **{name: value})
        with pytest.raises(StartupError, match=name):
            read_model_config(tmp_path)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_settings_that_are_off_or_only_describe_the_checkpoint_are_accepted(
    tmp_path: Path, family: str
) -> None:
    edit_config(
        write_model(tmp_path, family=family),
        use_mrope=False,
        clip_qkv=None,
        full_attn_mod=1,
        attn_implementation="flash_attention_2",
        _attn_implementation_autoset=True,
        max_window_layers=1,
        unsloth_version="2025.1.1",
        is_llama_config=True,
    )
    assert read_model_config(tmp_path).rope_configs[0].window == WINDOW
