"""Adapters that change the vocabulary, against PEFT."""

import pytest
import torch

from longreach_engine import StartupError
from support.adapters import PROMPT, assert_matches, write_adapter
from support.driving import Driver
from support.models import VOCABULARY, write_model

GROWN, NEW_TOKENS = VOCABULARY + 3, [VOCABULARY + 2, VOCABULARY, VOCABULARY + 1]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def assert_serves_as_peft(model, folder, **options):
    adapted = write_adapter(model, folder, **options)
    driver, size = Driver.load(model, adapter=str(folder)), adapted.config.vocab_size
    prompt = [token % size for token in PROMPT[:20]] + [5, 6, 7, size - 3, size - 2, size - 1]
    assert_matches(adapted, driver, prompt=prompt)
    # The likeliest tokens need not include these, so each row of the head is also scored.
    with torch.no_grad():
        expected = adapted(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    for token in prompt[-6:]:
        [output] = driver.run(prompt, 1, temperature=0, logit_bias={token: 100})
        assert output.logprobs.chosen == pytest.approx(expected[token].item(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("vocabulary", [None, GROWN, VOCABULARY - 9])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [6, 5]},
        {"trainable_token_indices": {"embed_tokens": [5, 6], "lm_head": [7]}},
        {"trainable_token_indices": {"lm_head": [7]}},
    ],
    ids=str,
)
def test_a_changed_vocabulary_matches_peft(tmp_path, options, vocabulary, tied):
    model = write_model(tmp_path / "model", tie_word_embeddings=tied)
    assert_serves_as_peft(model, tmp_path / "adapter", vocabulary=vocabulary, **options)


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (True, {"trainable_token_indices": NEW_TOKENS, "save_embeddings": False}),
        (
            False,
            {
                "trainable_token_indices": {"embed_tokens": NEW_TOKENS, "lm_head": NEW_TOKENS},
                "save_embeddings": False,
            },
        ),
        (True, {"target_modules": ["embed_tokens"]}),
        (True, {"target_modules": ["lm_head"]}),
        (True, {"target_modules": ["lm_head"], "trainable_token_indices": NEW_TOKENS}),
    ],
    ids=str,
)
def test_new_rows_need_to_be_saved_only_once(tmp_path, tied, options):
    model = write_model(tmp_path / "model", tie_word_embeddings=tied)
    assert_serves_as_peft(model, tmp_path / "adapter", vocabulary=GROWN, **options)


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"trainable_token_indices": NEW_TOKENS}),
        (True, {"trainable_token_indices": NEW_TOKENS[:1]}),
        (True, {"modules_to_save": ["embed_tokens"]}),
    ],
    ids=str,
)
def test_new_rows_that_were_not_saved_are_refused(tmp_path, tied, options):
    model = write_model(tmp_path / "model", tie_word_embeddings=tied)
    write_adapter(model, tmp_path, vocabulary=GROWN, save_embeddings=False, **options)
    with pytest.raises(StartupError, match="save_embedding_layers=True"):
        Driver.load(model, adapter=str(tmp_path))


def test_which_tokens_were_trained_is_part_of_the_caches_identity(tiny, tmp_path):
    def cached_tokens():
        driver = Driver.load(tiny, adapter=str(tmp_path), cache_dir=str(tmp_path / "kv"))
        tokens = driver.run(PROMPT, 1)[0].cached_tokens
        driver.core.cache.lower.flush(10)
        return tokens

    write_adapter(tiny, tmp_path, trainable_token_indices=[397])
    assert [cached_tokens(), cached_tokens()] == [0, 64]
    options = tmp_path / "adapter_config.json"
    options.write_text(options.read_text().replace(" 397\n", " 398\n"))
    assert cached_tokens() == 0
