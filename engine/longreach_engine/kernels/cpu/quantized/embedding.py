"""Embeddings that stay packed: a token's row is one channel of a panel, which a tied LM head shares."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from longreach_engine.kernels.cpu import instructions as isa
from longreach_engine.kernels.cpu.gemm import PANEL_WIDTH
from longreach_engine.kernels.cpu.instructions import I8, I16, I32
from longreach_engine.kernels.cpu.memory import Floats, Ints
from longreach_engine.kernels.cpu.quantized.instructions import InstructionSet, broadcast, constant
from longreach_engine.kernels.cpu.quantized.layout import BLOCK, PanelFormat
from longreach_engine.kernels.cpu.quantized.native import function_address
from longreach_engine.kernels.cpu.quantized.packed import Packable, host_instructions
from longreach_engine.kernels.cpu.quantized.product import BYTE_POINTER, loop
from longreach_engine.kernels.cpu.quantized.reader import INDEX, Block, byte_offset

# (the row to write in float32, panel, channel, blocks)
_IR_TYPE = ir.FunctionType(ir.VoidType(), [BYTE_POINTER, BYTE_POINTER, INDEX, INDEX])
_C_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def packed_embedding(table: Packable, panels: NDArray[Any]) -> Callable[[Ints], Floats]:
    """`panels` holds the table, packed as a linear layer."""
    build = partial(row_reader_module, table.format, host_instructions())
    read_row = _C_TYPE(function_address(f"row {table.format}", build))
    width, padded_width, scales = table.codes.shape[1], table.padded_inputs, table.channel_scales.numpy()

    def embed(tokens: Ints) -> Floats:
        row_scales = scales[tokens, None]  # first, since it checks the bounds
        rows = np.empty((len(tokens), padded_width), np.float32)
        first_row, first_panel = rows.ctypes.data, panels.ctypes.data
        for row, token in enumerate((tokens % len(scales)).tolist()):
            panel, channel = divmod(token, PANEL_WIDTH)
            source = first_panel + panel * panels.strides[0]
            read_row(first_row + row * rows.strides[0], source, channel, padded_width // BLOCK)
        scaled: Floats = rows[:, :width] * row_scales
        return scaled

    return embed


def row_reader_module(format_: PanelFormat, instructions: InstructionSet, name: str) -> ir.Module:
    module = ir.Module()
    function = ir.Function(module, _IR_TYPE, name)
    builder = ir.IRBuilder(function.append_basic_block("entry"))
    row, panel, channel, blocks = function.args
    lanes = Block(builder, instructions, format_, panel, INDEX(0), INDEX(0)).lanes
    lane = builder.urem(channel, INDEX(lanes))
    with loop(builder, INDEX(0), blocks) as index:
        block = Block(builder, instructions, format_, panel, index, builder.sub(channel, lane))
        target = byte_offset(builder, row, index, 4 * BLOCK)
        for position in range(0, BLOCK, format_.step_inputs):
            word = builder.extract_element(block.codes(position // format_.step_inputs, 0), lane)
            values = _step_values(builder, format_, word)
            for factor, apply in (
                (block.scale(position, 0), builder.fmul),
                (block.offset(position, 0), builder.fadd),
            ):
                if factor:
                    values = apply(
                        values, broadcast(builder, builder.extract_element(factor, lane), values.type.count)
                    )
            isa.store(builder, byte_offset(builder, target, position, 4), values)
    builder.ret_void()
    return module


def _step_values(builder: ir.IRBuilder, format_: PanelFormat, word: ir.Value) -> ir.Value:
    count = format_.step_inputs
    words, floats = ir.VectorType(I32, count), ir.VectorType(ir.FloatType(), count)
    codes = builder.zext(builder.bitcast(word, ir.VectorType(I16 if format_.floating else I8, count)), words)
    if format_.floating:
        return builder.bitcast(builder.shl(codes, constant(words, 16)), floats)
    return builder.sitofp(builder.sub(codes, constant(words, format_.zero_point)), floats)
