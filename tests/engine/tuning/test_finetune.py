"""Fine-tuning: shifted attention, training, resuming, and serving the adapter."""

import json
import shutil
import signal
import subprocess
from array import array
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from longreach_engine import StartupError
from longreach_engine.tuning.recipe import Recipe
from longreach_engine.tuning.shifted_attention import shifted_attention
from longreach_engine.tuning.trainer import Trainer, explain_resource_errors
from support.driving import Driver
from support.models import EACH_FAMILY, WINDOW, token_ids, words, write_model
from support.serving import COMMAND

STORED = Path(__file__).parents[2] / "tuning" / "stored"
STORED_MODEL = Path(__file__).parents[1] / "stored" / "model"
STORED_RECIPE = Recipe("stored", 300, "yarn", steps=3, learning_rate=0.01, rank=2, dtype="float32")
STORED_TOKENS = array("i", [at * at % 77 for at in range(900)])
UNTRAINABLE = {"nemotron_h": "RoPE, and nemotron_h has none", "gpt_oss": "attention sinks of gpt_oss"}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def served_loss(model, tokens, **settings):
    scores = Driver.load(model, **settings).run(list(tokens), 1, prompt_logprobs=0)[0].prompt_logprobs
    return -sum(score.chosen for score in scores) / len(scores)


@pytest.mark.parametrize("length", [5, 64, 75])
@pytest.mark.parametrize(("training", "sliding_window"), [(True, None), (False, None), (True, 4)])
def test_shifted_attention_matches_attention_with_an_explicit_mask(length, training, sliding_window):
    torch.manual_seed(0)
    inputs = queries, keys, values = [
        torch.randn(2, heads, length, 8, requires_grad=True) for heads in (9, 3, 3)
    ]
    position, group = torch.arange(length), -(-length // 4)
    distance = position[:, None] - position
    visible = ((distance >= 0) & (distance < (sliding_window or length))).repeat(9, 1, 1)
    if training and not sliding_window:
        for heads, groups in ((slice(4), position // group), (slice(4, 9), (position - group // 2) // group)):
            visible[heads] &= groups[:, None] == groups
    scores = 0.3 * queries @ keys.repeat_interleave(3, 1).mT
    expected = (
        scores.masked_fill(~visible, -torch.inf).softmax(-1) @ values.repeat_interleave(3, 1)
    ).transpose(1, 2)

    ours, _ = shifted_attention(
        SimpleNamespace(training=training), *inputs, None, scaling=0.3, sliding_window=sliding_window
    )
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), inputs) for each in (ours, expected))
    )


@pytest.mark.slow
@pytest.mark.parametrize(("family", "cause"), UNTRAINABLE.items())
def test_a_family_that_cannot_be_tuned_is_refused_by_name(tmp_path, family, cause):
    model = write_model(tmp_path / "model", family=family)
    with pytest.raises(StartupError, match=cause):
        Trainer(Recipe(str(model), 300), model, array("i", token_ids(900)), tmp_path, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rule"),
    [
        pytest.param(*each.values, rule, marks=each.marks)
        for each, rule in zip(EACH_FAMILY, cycle(["linear", "yarn"]))
        if each.values[0] not in UNTRAINABLE
    ],
)
def test_a_run_learns_and_its_adapter_is_served_with_the_loss_that_it_reported(tmp_path, family, rule):
    llama3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    extra = {"rope_scaling": llama3 | {"original_max_position_embeddings": 64}} if family == "llama" else {}
    model, context = write_model(tmp_path / "model", family=family, **extra), WINDOW + 80
    tokens = array("i", token_ids(24) * (context // 8))
    recipe = Recipe(str(model), context, rule, steps=3, learning_rate=3e-3, dtype="float32")
    first, *_, last = Trainer(recipe, model, tokens, tmp_path, "cpu").train(100)

    assert last.loss < first.loss - 0.05
    held_out, untuned = tokens[-context:], {"rope": rule, "rope_factor": context / WINDOW}
    assert served_loss(model, held_out, **untuned) == pytest.approx(first.loss, abs=1e-3)
    assert served_loss(model, held_out, adapter=str(tmp_path)) == pytest.approx(last.loss, abs=1e-3)
    assert Driver.load(model, adapter=str(tmp_path)).core.info.window == context


def test_a_run_that_resumes_ends_as_one_that_never_stopped(tiny, tmp_path):
    recipe, tokens = Recipe(str(tiny), 64, steps=5, batch=2), array("i", token_ids(300))
    whole, resumed = (tmp_path / name for name in ("whole", "resumed"))
    whole.mkdir()
    resumed.mkdir()
    list(Trainer(recipe, tiny, tokens, whole, "cpu").train(2))
    with closing(Trainer(recipe, tiny, tokens, resumed, "cpu").train(2)) as reports:
        next(report for report in reports if report.step == 3)

    with pytest.raises(StartupError, match="whose batch is 2, not 1"):
        Trainer(replace(recipe, batch=1), tiny, tokens, resumed, "cpu")
    with pytest.raises(StartupError, match="whose data is"):
        Trainer(recipe, tiny, tokens[1:], resumed, "cpu")
    assert [report.step for report in Trainer(recipe, tiny, tokens, resumed, "cpu").train(100)] == [4, 5, 5]
    torch.testing.assert_close(
        *(load_file(each / "adapter_model.safetensors") for each in (whole, resumed)), rtol=0, atol=0
    )
    assert not (resumed / "resume.pt").exists()


def test_an_adapter_and_an_unfinished_run_of_format_1_still_open(tmp_path):
    """Never regenerate the files in `stored`: they stand for files that users already have."""
    loss = json.loads((STORED / "loss.json").read_text())
    assert served_loss(STORED_MODEL, STORED_TOKENS[-300:], adapter=str(STORED / "adapter")) == pytest.approx(
        loss, abs=1e-3
    )
    shutil.copy(STORED / "resume.pt", tmp_path)
    reports = list(Trainer(STORED_RECIPE, STORED_MODEL, STORED_TOKENS, tmp_path, "cpu").train(100))
    assert (reports[0].step, reports[-1].loss) == (2, pytest.approx(loss, abs=1e-3))


@pytest.mark.slow
def test_the_command_stops_on_a_signal_resumes_and_writes_what_peft_loads(tmp_path):
    model = write_model(tmp_path / "model", tie_word_embeddings=True)
    data, out = tmp_path / "a.txt", tmp_path / "out"
    data.write_text(words(2000))
    flags = ["--context", "512", "--out", out, "--steps", "40", "--learning-rate", "0.002"]
    command = [COMMAND[0], "finetune", model, data, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "step 0/40: held-out loss" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "The same command resumes" in process.stderr.read()
    log = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=True).stderr
    assert log.startswith("Resuming after step") and "step 40/40: held-out loss" in log

    config = AutoConfig.from_pretrained(model)
    config.rope_parameters |= {"rope_type": "linear", "factor": 2.0}
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model, config=config), out)
    tokens = torch.tensor([token_ids(500)])
    expected = adapted(tokens, labels=tokens).loss.item()
    assert served_loss(model, tokens[0].tolist(), adapter=str(out)) == pytest.approx(expected, abs=1e-3)
    assert {name.split(".")[-2] for name in load_file(out / "adapter_model.safetensors")} == {
        *("lora_A", "lora_B", "embed_tokens", "norm", "input_layernorm", "post_attention_layernorm")
    }


def test_a_full_disk_gives_an_error_that_says_so(tiny, tmp_path):
    (tmp_path / "resume.pt.part").symlink_to("/dev/full")
    with pytest.raises((StartupError, OSError), match="No space left"), explain_resource_errors():
        list(Trainer(Recipe(str(tiny), 64), tiny, array("i", token_ids(128)), tmp_path, "cpu").train(9))


def test_too_little_data_is_refused(tiny, tmp_path):
    with pytest.raises(StartupError, match=r"has 127 tokens\. It needs 128"):
        Trainer(Recipe(str(tiny), 64), tiny, array("i", token_ids(127)), tmp_path, "cpu")
