"""Compiling a function from LLVM IR, without Numba, and caching its machine code beside Numba's."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import xxhash
from llvmlite import binding, ir

from longreach_engine.kernels.cpu.compiler import (
    CACHE_FOLDER,
    CPU_FEATURES,
    CPU_NAME,
    target_machine,
    warn_uncached,
)

_DIGEST_BYTES = 8

_engines: dict[str, binding.ExecutionEngine] = {}  # each owns its function's machine code


def optimize(module: ir.Module, machine: binding.TargetMachine) -> binding.ModuleRef:
    """Only stack slots become registers. The usual passes would reorder the sums, and then spill them."""
    parsed = binding.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return parsed


def function_address(description: str, build: Callable[[str], ir.Module]) -> int:
    """`build` defines a function of the name that it is given. `description` must determine its code."""
    name = "native_" + xxhash.xxh3_64_hexdigest(f"{description} {CPU_NAME} {CPU_FEATURES}".encode())
    if name not in _engines:
        machine = target_machine()
        if not (code := _load(name)):
            code = machine.emit_object(optimize(build(name), machine))
            _save(name, code)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines[name] = engine
    return int(_engines[name].get_function_address(name))


def _load(name: str) -> bytes | None:
    """A file that is damaged, or still being written by another rank, fails its checksum."""
    with contextlib.suppress(OSError):
        saved = Path(CACHE_FOLDER, name).read_bytes()
        if saved[:_DIGEST_BYTES] == xxhash.xxh3_64_digest(code := saved[_DIGEST_BYTES:]):
            return code
    return None


def _save(name: str, code: bytes) -> None:
    try:
        Path(CACHE_FOLDER, name).write_bytes(xxhash.xxh3_64_digest(code) + code)
    except OSError as error:
        warn_uncached(error)
