"""Speeding up Triton's interpreter, which spends most of its time working out types that it has seen before.

One patch drops overflow checks, and one mends a mask's dtype. The rest are caches:
Triton's own code runs, with all its checks, the first time that it meets a case.
The patches rely on Triton's internals, so other versions than these run unpatched.
tests/gpu/test_fast_interpreter.py checks that they change no bit of a result.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

KNOWN_VERSIONS = ("3.6.", "3.7.", "3.8.", "3.9.")


def speed_up():
    if not triton.__version__.startswith(KNOWN_VERSIONS):
        return
    # Overflow checks end in a device assertion, which the interpreter ignores outside debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    _keep_splats_boolean(builder)
    _patch_language_once()
    interpreter._get_np_dtype = _cached(interpreter._get_np_dtype, lambda dtype: dtype.name)
    tl.block_type.to_ir = _cached(tl.block_type.to_ir, lambda block, builder: block.name)
    _cache_constructors()
    _cache_operand_conversions()


def _cached(function, key):
    results = {}

    def lookup(*arguments):
        case = key(*arguments)
        if case not in results:
            results[case] = function(*arguments)
        return results[case]

    return lookup


def _keep_splats_boolean(builder):
    """The interpreter gives a scalar comparison its operands' dtype, which 3.9 refuses in a mask."""
    splat = builder.create_splat

    def splat_as_boolean(block, scalar):
        is_boolean = scalar.data.dtype == np.bool_
        return splat(block, interpreter.TensorHandle(scalar.data, tl.int1) if is_boolean else scalar)

    builder.create_splat = splat_as_boolean


def _patch_language_once():
    """The interpreter patches `triton.language` at every call of a jit function, nested ones included."""
    patch = _cached(interpreter._patch_lang, lambda function: function.__globals__["__name__"])
    permanent = SimpleNamespace(restore=lambda: None)

    def patch_permanently(function):
        patch(function)
        return permanent

    interpreter._patch_lang = patch_permanently


def _cache_constructors():
    def fields_set_by(constructor):
        def fields(*arguments):
            instance = SimpleNamespace()
            constructor(instance, *arguments)
            return vars(instance)

        return fields

    block_fields = _cached(
        fields_set_by(tl.block_type.__init__),
        lambda element, shape: (element.name, *[getattr(size, "value", size) for size in shape]),
    )
    tl.block_type.__init__ = lambda self, element, shape: vars(self).update(block_fields(element, shape))

    init_tensor, tensor_fields = tl.tensor.__init__, {}

    def init_like_earlier_tensor(self, handle, dtype):
        if dtype.name in tensor_fields:
            vars(self).update(tensor_fields[dtype.name], handle=handle)
        else:
            init_tensor(self, handle, dtype)
            tensor_fields[dtype.name] = vars(self) | {"handle": None}

    tl.tensor.__init__ = init_like_earlier_tensor


def _cache_operand_conversions():
    """Remember the types to which a binary operator promotes and broadcasts its operands."""
    semantic = interpreter.interpreter_semantic
    convert, first_results = semantic.binary_op_type_checking_impl, {}

    def case_of(operand):
        # A constant goes by its repr, since 0.0 == -0.0 and 1 == 1.0 == True.
        return operand.type.name if isinstance(operand, tl.tensor) else repr(operand)

    def convert_like(operand, earlier):
        if not isinstance(operand, tl.tensor):
            return earlier  # the same constant
        if operand.type.name == earlier.type.name:
            return operand
        data = np.empty_like(earlier.handle.data, order="C")
        data[...] = operand.handle.data
        return tl.tensor(interpreter.TensorHandle(data, earlier.handle.dtype), earlier.type)

    def convert_operands(left, right, *flags, **named_flags):
        case = case_of(left), case_of(right), flags, *named_flags.items()
        if case in first_results:
            return tuple(map(convert_like, (left, right), first_results[case]))
        result = convert(left, right, *flags, **named_flags)
        dtypes = [operand.dtype for operand in (left, right) if isinstance(operand, tl.tensor)]
        if not any(dtype.is_bf16() or dtype.is_fp8() for dtype in dtypes):  # NumPy cannot convert these
            first_results[case] = result
        return result

    semantic.binary_op_type_checking_impl = convert_operands
