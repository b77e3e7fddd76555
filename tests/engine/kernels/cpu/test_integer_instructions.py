"""The quantized product, compiled for every instruction set, and run on each that this CPU has."""

import numpy as np
import pytest
import torch
from llvmlite import binding

from longreach_engine.kernels.cpu import packed_linear
from longreach_engine.kernels.cpu.epilogue import STORE
from longreach_engine.kernels.cpu.memory import Arena
from longreach_engine.kernels.cpu.quantized.instructions import InstructionSet
from longreach_engine.kernels.cpu.quantized.native import optimize
from longreach_engine.kernels.cpu.quantized.packed import Packable, host_instructions
from longreach_engine.kernels.cpu.quantized.product import product_module
from longreach_engine.kernels.interface import LinearWeights
from support.quantized_formats import random_weight

pytestmark = pytest.mark.slow

CPUS = {
    "znver5": ("x86_64", InstructionSet("vpdpbusd", 16)),
    "sapphirerapids": ("x86_64", InstructionSet("vpdpbusd", 16)),
    "alderlake": ("x86_64", InstructionSet("vpdpbusd", 8)),
    "skylake-avx512": ("x86_64", InstructionSet("vpmaddubsw", 16)),
    "haswell": ("x86_64", InstructionSet("vpmaddubsw", 8)),
    "nehalem": ("x86_64", InstructionSet("portable", 4)),
    "neoverse-n1": ("aarch64", InstructionSet("sdot", 4)),
    "cortex-a72": ("aarch64", InstructionSet("portable", 4)),
}


@pytest.mark.parametrize("cpu", CPUS)
def test_a_cpu_gets_its_own_dot_product(cpu):
    architecture, expected = CPUS[cpu]
    if not binding.get_process_triple().startswith(architecture):
        pytest.skip(f"this CPU is not {architecture}")
    machine = binding.Target.from_default_triple().create_target_machine(cpu=cpu)
    assert InstructionSet.of(machine) == expected
    if expected.dot != "portable":
        module = product_module(Packable.of(random_weight("MXFP4", 16, 64)).format, expected, "product")
        assert expected.dot in machine.emit_assembly(optimize(module, machine))


def lesser_forms():
    host = host_instructions()
    forms = {InstructionSet("portable", 4)}
    if host.lanes > 4:
        forms |= {InstructionSet(dot, lanes) for dot in (host.dot, "vpmaddubsw") for lanes in (8, host.lanes)}
    return sorted(forms - {host}, key=str)


@pytest.mark.parametrize("form", lesser_forms(), ids=str)
@pytest.mark.parametrize("name", ["Q4_K", "IQ4_XS"])
def test_each_form_gives_the_same_bits(name, form, monkeypatch):
    weights, x = [LinearWeights(random_weight(name, 80, 512))], torch.randn(23, 512).numpy()
    expected = packed_linear.pack_linear(weights, None, STORE, Arena(), threads=1).forward(x)
    monkeypatch.setattr(packed_linear, "host_instructions", lambda: form)
    linear = packed_linear.pack_linear(weights, None, STORE, Arena(), threads=1)
    np.testing.assert_array_equal(linear.forward(x), expected)
    np.testing.assert_array_equal(linear.forward(x[:1]), expected[:1])
