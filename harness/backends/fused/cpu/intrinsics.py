"""What the machine needs and Numba lacks: raw pointers, atomics, bit casts, and an exp that vectorises."""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import float32, int16, int32, int64, njit, types, void
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic

_LONG = ir.IntType(64)


def _instruction(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function of one argument for jitted code. `emit` gets the builder, the result's type and the argument."""

    def define(_context: Any, argument: Any) -> Any:
        return signature, lambda context, code, _, args: emit(
            code, context.get_value_type(signature.return_type), *args
        )

    return intrinsic(define)


def _pointer(target: Any) -> Any:
    return _instruction(target(int64), lambda code, result, address: code.inttoptr(address, result))


floats, shorts = _pointer(types.CPointer(float32)), _pointer(types.CPointer(int16))
octets, ints, longs = (_pointer(types.CPointer(kind)) for kind in (types.uint8, int32, int64))
untyped = _pointer(types.voidptr)
bits_of = _instruction(int32(float32), lambda code, result, value: code.bitcast(value, result))
from_bits = _instruction(float32(int32), lambda code, result, value: code.bitcast(value, result))
half_bits = _instruction(
    int16(float32), lambda code, result, value: code.bitcast(code.fptrunc(value, ir.HalfType()), result)
)
atomic_load = _instruction(
    int64(int64), lambda code, _, address: code.load_atomic(code.inttoptr(address, _LONG.as_pointer()), "acquire", 8)
)


@intrinsic
def atomic_add(_context: Any, address: Any, amount: Any) -> Any:
    """Returns the value before."""

    def emit(_context: Any, code: Any, _signature: Any, args: Any) -> Any:
        return code.atomic_rmw("add", code.inttoptr(args[0], _LONG.as_pointer()), args[1], "acq_rel")

    return int64(int64, int64), emit


@intrinsic
def call_tile(_context: Any, function: Any, arguments: Any) -> Any:
    def emit(_context: Any, code: Any, _signature: Any, args: Any) -> None:
        tile = code.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [_LONG] * 7).as_pointer())
        code.call(tile, [code.extract_value(args[1], index) for index in range(7)])

    return void(int64, types.UniTuple(int64, 7)), emit


@intrinsic
def larger(_context: Any, first: Any, second: Any) -> Any:
    """A maximum that LLVM may vectorise across a loop."""

    def emit(_context: Any, code: Any, _signature: Any, args: Any) -> Any:
        kind = ir.FloatType()
        maximum = get_or_insert_function(code.module, ir.FunctionType(kind, [kind, kind]), "llvm.maxnum.f32")
        return code.call(maximum, args, fastmath=("nnan", "nsz"))

    return float32(float32, float32), emit


def _emit_wait(code: Any, _result: Any, give_way: Any) -> None:
    with code.if_then(give_way):
        code.call(get_or_insert_function(code.module, ir.FunctionType(ir.IntType(32), []), "sched_yield"), [])
    if platform.machine() in ("x86_64", "AMD64"):
        code.call(get_or_insert_function(code.module, ir.FunctionType(ir.VoidType(), []), "llvm.x86.sse2.pause"), [])


wait = _instruction(void(types.boolean), _emit_wait)

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
kernel = njit(fastmath={"contract"}, **_OPTIONS)
reduction = njit(fastmath={"contract", "reassoc", "nsz"}, **_OPTIONS)
inline = njit(fastmath={"contract"}, forceinline=True, **_OPTIONS)


@inline
def exp(x: float) -> float:
    """e^x within 2 ulp, for x clamped to ±87."""
    x = -larger(-larger(x, float32(-87)), float32(-87))
    # Adding 1.5 × 2^23 rounds to a whole number, and leaves it in the low bits.
    shifted = x * float32(1.4426950409) + float32(12582912)
    power = shifted - float32(12582912)
    r = x - power * float32(0.693359375) + power * float32(2.12194440e-4)  # ln 2 in two parts
    series = ((r * float32(1 / 5040) + float32(1 / 720)) * r + float32(1 / 120)) * r + float32(1 / 24)
    series = (((series * r + float32(1 / 6)) * r + float32(1 / 2)) * r + float32(1)) * r + float32(1)
    return series * from_bits(int32((bits_of(shifted) + 127) << 23))


@inline
def bfloat16_bits(x: float) -> int:
    """The nearest bfloat16, with ties to even."""
    return int16((bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16)


@inline
def round_to_fp8(x: float) -> float:
    """The nearest float8_e4m3fn, saturating."""
    x = float32(448) if x > float32(448) else float32(-448) if x < float32(-448) else x
    # Adding 1.5 × 2^20 times its power of two leaves a number three bits of mantissa.
    magic = from_bits(int32(bits_of(larger(abs(x), float32(2**-6))) & 0x7F800000)) * float32(1.5 * 2**20)
    return (x + magic) - magic
