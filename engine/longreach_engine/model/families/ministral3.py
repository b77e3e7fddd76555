"""Ministral 3: Mistral, with queries that grow with their position as Llama 4's do."""

from longreach_engine.config import QueryScale
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.families.family import Family, HFConfig


def _configure(hf: HFConfig, model: ModelConfig) -> ModelConfig:
    match hf["rope_parameters"]:
        case {
            "llama_4_scaling_beta": int(beta) | float(beta),
            "original_max_position_embeddings": int(period),
        }:
            if 0 <= beta < float("inf"):
                return model.with_shape(query_scale=QueryScale(beta, period) if beta else None)
    raise ValueError(
        "rope_parameters must have original_max_position_embeddings, and a llama_4_scaling_beta of 0 or more."
    )


FAMILY = Family(
    "Ministral3Config",
    ("Ministral3ForCausalLM", "Ministral3Model"),
    ("hidden_act", "sliding_window"),
    configure=_configure,
    rope_settings=("llama_4_scaling_beta", "max_position_embeddings"),
    mixed_layers=False,
)
