"""The reference recurrence against transformers' layers."""

import pytest
import torch
from transformers import NemotronHConfig, Qwen3_5TextConfig
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from longreach_engine.config import RecurrentShape
from longreach_engine.kernels.recurrence import RecurrentWeights
from support.recurrence import REFERENCE

HIDDEN, HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE, CONV_WIDTH = 24, 6, 2, 16, 32, 4
SIZES = HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE, CONV_WIDTH


def randomized(layer):
    torch.manual_seed(0)
    for parameter in layer.requires_grad_(False).parameters():
        parameter.normal_(std=0.4)
    layer.A_log.copy_(torch.linspace(-5, 1, HEADS))
    return layer.eval()


def gated_delta_net():
    config = Qwen3_5TextConfig(
        hidden_size=HIDDEN,
        linear_num_value_heads=HEADS,
        linear_num_key_heads=KEY_HEADS,
        linear_key_head_dim=KEY_SIZE,
        linear_value_head_dim=VALUE_SIZE,
        linear_conv_kernel_dim=CONV_WIDTH,
    )
    layer = randomized(Qwen3_5GatedDeltaNet(config, 0))
    weights = RecurrentWeights(
        RecurrentShape(*SIZES, delta_rule=True),
        conv=layer.conv1d.weight[:, 0].T,
        conv_bias=torch.zeros(layer.conv_dim),
        decay_rate=-layer.A_log.exp(),
        dt_bias=layer.dt_bias,
        norm=layer.norm.weight.repeat(HEADS),
        norm_epsilon=config.rms_norm_eps,
    )
    parts = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_a, layer.in_proj_b
    return layer, weights, torch.cat([part.weight for part in parts])


def mamba2():
    config = NemotronHConfig(
        hidden_size=HIDDEN,
        mamba_num_heads=HEADS,
        n_groups=KEY_HEADS,
        ssm_state_size=KEY_SIZE,
        mamba_head_dim=VALUE_SIZE,
        conv_kernel=CONV_WIDTH,
        chunk_size=32,
        time_step_limit=(0.2, 1.5),
    )
    layer = randomized(NemotronHMamba2Mixer(config, 0))

    def as_qkv(channels):
        x, b, c = channels.split([HEADS * VALUE_SIZE, KEY_HEADS * KEY_SIZE, KEY_HEADS * KEY_SIZE])
        return torch.cat([c, b, x])

    weights = RecurrentWeights(
        RecurrentShape(*SIZES, delta_rule=False),
        conv=as_qkv(layer.conv1d.weight[:, 0]).T,
        conv_bias=as_qkv(layer.conv1d.bias),
        decay_rate=-layer.A_log.exp(),
        dt_bias=layer.dt_bias,
        norm=layer.norm.weight,
        norm_epsilon=config.layer_norm_epsilon,
        skip=layer.D,
        dt_limits=config.time_step_limit,
    )
    z, channels, a = layer.in_proj.weight.split([HEADS * VALUE_SIZE, layer.conv_dim, HEADS])
    return layer, weights, torch.cat([as_qkv(channels), z, a])


@pytest.mark.parametrize("build", [gated_delta_net, mamba2])
@pytest.mark.parametrize("chunks", [[(80,)], [(2,), (64, 9), (1,), (1, 1, 2)]])
def test_the_reference_matches_transformers_however_a_sequence_is_cut(build, chunks):
    layer, weights, in_proj = build()
    x = torch.randn(80, HIDDEN)
    inputs = (x @ in_proj.T).split([sum(lengths) for lengths in chunks])
    outputs, _, _ = REFERENCE.run(weights, [[lengths] for lengths in chunks], inputs)
    torch.testing.assert_close(layer.out_proj(torch.cat(outputs)), layer(x[None])[0], rtol=1e-4, atol=1e-4)
