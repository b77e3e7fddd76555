"""Write `samples/`: tiny models as llama.cpp converts them, and transformers' logprobs for the originals.

    PYTHONPATH=tests python tests/engine/model/gguf/write_samples.py LLAMA_CPP_SOURCE [SAMPLE...]

Matrices are rounded first, so that Q8_0 holds them exactly and the files compress well.
"""

import json
import lzma
import sys
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from support.models import VOCABULARY, add_tokens, fresh_pass, token_ids, write_model

FOLDER = Path(__file__).with_name("samples")
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
NO_TIME_STEP_LIMIT = {"time_step_limit": [0.0, float("inf")]}
# A family, and changes to its usual settings. Most remove one that GGUF has no place for.
SAMPLES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0} | LLAMA3 | ORIGINAL},
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "ministral3": ("ministral3", {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}),
    "granite": ("granite", {"head_dim": 16}),
    "phi3": ("phi3", {"sliding_window": 50}),
    "phi3_longrope": (
        "phi3",
        {
            "rope_parameters": {
                "rope_type": "longrope",
                "short_factor": [1 + pair / 8 for pair in range(6)],
                "long_factor": [2.0 + pair for pair in range(6)],
            },
            **ORIGINAL,
        },
    ),
    "qwen2_fused": ("qwen2", {"use_sliding_window": False}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"moe_intermediate_size": 32, "mlp_only_layers": []}),
    "qwen3_5": ("qwen3_5_text", {"linear_num_value_heads": 6}),
    "qwen3_5_moe_fused": ("qwen3_5_moe_text", {"shared_expert_intermediate_size": 64}),
    "gemma3": ("gemma3_text", {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None}),
    "gemma4": ("gemma4_text", {"hidden_size_per_layer_input": 32}),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 7.0}),
    "nemotron_h": ("nemotron_h", {"hybrid_override_pattern": "M-*M-"} | NO_TIME_STEP_LIMIT),
    "nemotron_h_moe": ("nemotron_h", {"hybrid_override_pattern": "ME*ME"} | NO_TIME_STEP_LIMIT),
}


def round_matrices(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    for name, weight in model.state_dict().items():
        if model.config.model_type == "gpt_oss" and weight.ndim == 3:
            weight = weight.mT
        if weight.ndim > 1 and weight.shape[-1] % 32 == 0 and not name.endswith("bias"):
            blocks = weight.unflatten(-1, (-1, 32))
            scales = (blocks.std(-1, keepdim=True) / 127).half().float()
            blocks.copy_(blocks.sign() * 127 * scales)
    model.save_pretrained(folder)


def convert(folder, output, fused):
    import conversion
    import gguf

    conversion.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    settings = conversion.ModelBase.load_hparams(folder, False)
    if "mlp" in settings.get("layers_block_type", ()):  # as the dense Nemotrons are published
        settings = {key: value for key, value in settings.items() if "expert" not in key}
        settings |= SAMPLES["nemotron_h"][1]
    base = conversion.get_model_class(settings["architectures"][0])

    class Converter(base):
        """It knows only published tokenizers."""

        model_arch = base.model_arch
        no_mtp = True

        def set_vocab(self):
            self._set_vocab_gpt2()

    Converter(
        folder,
        gguf.LlamaFileType.MOSTLY_Q8_0,
        output,
        hparams=settings,
        fuse_qkv=fused,
        fuse_gate_up_exps=fused,
    ).write()


def write_sample(name, folder):
    family, changes = SAMPLES[name]
    write_model(folder, family=family, **{"intermediate_size": 96} | changes)
    add_tokens(folder, controls=["<|endoftext|>"])  # Qwen's tokenizer class would add it
    spare = VOCABULARY - Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    add_tokens(folder, [f"<spare{index}>" for index in range(spare)])  # or else Gemma's embedding is cut
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"tokenizer_class": "TokenizersBackend", "unk_token": None}))
    round_matrices(folder)
    convert(folder, folder / "model.gguf", fused=name.endswith("_fused"))
    (FOLDER / f"{name}.gguf.xz").write_bytes(lzma.compress((folder / "model.gguf").read_bytes()))
    tokens, steps = token_ids(90), []
    for _ in range(3):
        best = fresh_pass(folder, tokens, last=1)[0].topk(5)
        steps.append(
            {token: round(value, 5) for value, token in zip(*(x.tolist() for x in best), strict=True)}
        )
        tokens.append(int(best.indices[0]))
    (FOLDER / f"{name}.json").write_text(json.dumps(steps) + "\n")


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for sample in sys.argv[2:] or SAMPLES:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            write_sample(sample, Path(scratch))
