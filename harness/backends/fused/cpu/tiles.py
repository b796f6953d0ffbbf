"""The inner loops of every CPU product, generated as LLVM vector code for this processor.

A tile multiplies a few rows of inputs by one panel: the weights of 16 outputs, stored input by input, so that a
vector lane is an output and nothing is summed across lanes. Attention's keys and values are panels too.

    tile(panel, inputs, input_stride, depth, sums, sums_stride, add)     strides are in bytes
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

LANES = 16
PREFETCH_BYTES = 2048
PAIRED = "bfloat16 pairs"  # the kind whose weights and inputs are both bfloat16, for AVX-512's dot product
INT8_RUN = 512  # the most products of int8 and int16 that an int32 can sum

_BYTE, _SHORT, _INT, _LONG, _FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _INTS, _PAIRS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES), ir.VectorType(_SHORT, 2 * LANES)
_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, PAIRED: 4}


class _Bfloat16(ir.Type):
    """llvmlite has no class for this type of LLVM's."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16_PAIRS = ir.VectorType(_Bfloat16(), 2 * LANES)


class Tiles:
    """`addresses[n - 1]` is the function for n rows. It lives as long as this object."""

    def __init__(self, kind: str, group_size: int, processor: str, features: str) -> None:
        wide = "+avx512bw" in features
        most_rows = (8 if wide else 4) if kind.startswith("int") else (12 if wide else 6)  # what the registers hold
        module = ir.Module()
        for rows in range(1, most_rows + 1):
            _Tile(module, rows, features).emit(kind, group_size)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            processor, features, jit=True
        )
        code = llvm.parse_assembly(str(module))
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(code, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        self._engine = llvm.create_mcjit_compiler(code, machine)
        self._engine.finalize_object()
        self.addresses = np.array([self._engine.get_function_address(f"tile{n + 1}") for n in range(most_rows)])


def host_prefers_pairs() -> bool:
    """Not with AMX, whose units only torch's library uses."""
    features = llvm.get_host_cpu_features()
    return bool(features.get("avx512bf16") and not features.get("amx-bf16"))


@cache
def host_tiles(kind: str, group_size: int = 0) -> Tiles:
    return Tiles(kind, group_size, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def _filled(kind: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(kind, [value] * kind.count)


class _Tile:
    def __init__(self, module: ir.Module, rows: int, features: str) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_LONG] * 7), f"tile{rows}")
        self.code, self.rows, self.features = ir.IRBuilder(function.append_basic_block()), rows, features
        self.panel, inputs, input_stride, self.depth, sums, sums_stride, self.add = function.args
        self.inputs = [self.at(inputs, input_stride, row) for row in range(rows)]
        self.sums = [self.at(sums, sums_stride, row) for row in range(rows)]

    def emit(self, kind: str, group_size: int) -> None:
        with self.code.if_then(self.code.icmp_signed("==", self.add, _LONG(0))):
            for address in self.sums:
                self.store(_filled(_FLOATS, 0), address)
        if kind == "int4":
            self.int4_product(group_size)
        elif kind == "int8":
            self.int8_product()
        else:
            self.float_product(kind)
        self.code.ret_void()

    def float_product(self, kind: str) -> None:
        """The panel is [depth, 16] of `kind`, and the inputs are float32. For PAIRED, both are pairs of bfloat16."""
        code, size = self.code, LANES * _ITEM_BYTES[kind]
        depth = code.lshr(self.depth, _LONG(1)) if kind == PAIRED else self.depth
        multiply_add = self.multiply_add_pairs if kind == PAIRED else self.multiply_add
        chains = max(1, 4 // self.rows)  # independent sums, which hide an addition's latency
        totals = [[self.variable(_FLOATS) for _ in range(chains)] for _ in range(self.rows)]

        def multiply(start: ir.Value, ahead: int) -> None:
            address = self.at(self.panel, start, size, ahead * size)
            if ahead * size % 64 == 0:
                self.prefetch(address)
            weights = self.load_floats(kind, address)
            for row, inputs in enumerate(self.inputs):
                value = self.spread(self.load(_FLOAT, self.at(inputs, start, 4, ahead * 4)))
                self.update(totals[row][ahead % chains], multiply_add, weights, value)

        unrolled = 1 if kind == PAIRED and self.rows > 4 else 4  # unrolled, many rows' addresses leave the registers
        whole = code.and_(depth, _LONG(-unrolled))
        with self.loop(_LONG(0), whole, unrolled) as k:
            for ahead in range(unrolled):
                multiply(k, ahead)
        with self.loop(whole, depth, 1) as k:
            multiply(k, 0)
        for address, parts in zip(self.sums, totals, strict=True):
            for part in parts:
                self.add_to(address, code.load(part), _filled(_FLOATS, 256 if kind == "float8_e4m3fn" else 1))

    def load_floats(self, kind: str, address: ir.Value) -> ir.Value:
        code, shorts, halves = self.code, ir.VectorType(_SHORT, LANES), ir.VectorType(ir.HalfType(), LANES)
        if kind in ("float32", PAIRED):
            return self.load(_FLOATS, address)
        if kind == "bfloat16":
            return code.bitcast(code.shl(code.zext(self.load(shorts, address), _INTS), _filled(_INTS, 16)), _FLOATS)
        if kind == "float16":
            return code.fpext(self.load(halves, address), _FLOATS)
        # Moved into a float16's fields, an FP8 number reads as 1/256 of its value.
        bits = code.shl(code.sext(self.load(ir.VectorType(_BYTE, LANES), address), shorts), _filled(shorts, 7))
        return code.fpext(code.bitcast(code.and_(bits, _filled(shorts, 0xBFFF)), halves), _FLOATS)

    def multiply_add_pairs(self, first: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value:
        code = self.code
        if "+avx512bf16" in self.features:
            pairs = (code.bitcast(vector, _BFLOAT16_PAIRS) for vector in (first, second))
            return self.call("llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, *pairs)
        mine, theirs = (self.split_pairs(code.bitcast(vector, _INTS)) for vector in (first, second))
        return self.multiply_add(mine[1], theirs[1], self.multiply_add(mine[0], theirs[0], total))

    def split_pairs(self, words: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The bfloat16 in the low half of each word, and the one in its high half."""
        low, high = self.code.shl(words, _filled(_INTS, 16)), self.code.and_(words, _filled(_INTS, -65536))
        return self.code.bitcast(low, _FLOATS), self.code.bitcast(high, _FLOATS)

    def int8_product(self) -> None:
        """The panel is [depth / 2, 16, 2] of int8, and the inputs are int16."""
        code = self.code
        with self.loop(_LONG(0), self.depth, INT8_RUN) as start:
            totals = [self.variable(_INTS) for _ in range(self.rows)]
            end = code.add(start, _LONG(INT8_RUN))
            with self.loop(start, code.select(code.icmp_signed("<", end, self.depth), end, self.depth), 4) as k:
                self.prefetch(self.at(self.panel, k, LANES))
                for ahead in (0, 2):
                    pairs = self.load(ir.VectorType(_BYTE, 2 * LANES), self.at(self.panel, k, LANES, ahead * LANES))
                    self.multiply_pairs(totals, code.sext(pairs, _PAIRS), k, ahead)
            for address, total in zip(self.sums, totals, strict=True):
                self.add_to(address, code.sitofp(code.load(total), _FLOATS), _filled(_FLOATS, 1))

    def int4_product(self, group_size: int) -> None:
        """A group is group_size / 8 vectors of words, then one of steps and offsets.

        Nibble j of a word's two halves holds inputs 2j and 2j + 1. A row of inputs is int16, then each group's sum.
        """
        code, size = self.code, (group_size // 8 + 1) * 64
        unrolled = group_size if self.rows == 1 else 8  # more rows would spill registers
        with self.loop(_LONG(0), code.sdiv(self.depth, _LONG(group_size)), 1) as group:
            totals = [self.variable(_INTS) for _ in range(self.rows)]
            start = self.at(self.panel, group, size)
            with self.loop(_LONG(0), _LONG(group_size), unrolled) as within:
                k = self.at(within, group, group_size)
                for ahead in range(0, unrolled, 8):
                    address = self.at(start, within, 8, ahead * 8)
                    self.prefetch(address)
                    words = self.load(_PAIRS, address)
                    for nibble in range(4):
                        codes = code.and_(code.lshr(words, _filled(_PAIRS, 4 * nibble)), _filled(_PAIRS, 15))
                        self.multiply_pairs(totals, codes, k, ahead + 2 * nibble)
            address = code.add(start, _LONG(size - 64))
            self.prefetch(address)
            step, offset = self.split_pairs(self.load(_INTS, address))
            for inputs, sums, total in zip(self.inputs, self.sums, totals, strict=True):
                self.add_to(sums, code.sitofp(code.load(total), _FLOATS), step)
                self.add_to(
                    sums, self.spread(self.load(_FLOAT, self.at(self.at(inputs, self.depth, 2), group, 4))), offset
                )

    def multiply_pairs(self, totals: list[ir.Value], weights: ir.Value, k: ir.Value, ahead: int) -> None:
        for inputs, total in zip(self.inputs, totals, strict=True):
            pair = self.spread(self.load(_INT, self.at(inputs, k, 2, ahead * 2)))
            self.update(total, self.code.add, self.dot_pairs(weights, self.code.bitcast(pair, _PAIRS)))

    def dot_pairs(self, first: ir.Value, second: ir.Value) -> ir.Value:
        """The sums of adjacent products of two int16 vectors: one instruction on x86."""
        code = self.code
        if "+avx512bw" in self.features:
            return self.call("llvm.x86.avx512.pmaddw.d.512", _INTS, first, second)
        if "+avx2" in self.features:
            halves = [
                [self.pick(pairs, range(start, start + LANES)) for pairs in (first, second)] for start in (0, LANES)
            ]
            low, high = (self.call("llvm.x86.avx2.pmadd.wd", ir.VectorType(_INT, 8), *half) for half in halves)
            return code.shuffle_vector(low, high, ir.Constant(_INTS, list(range(LANES))))
        products = code.mul(*(code.sext(pairs, ir.VectorType(_INT, 2 * LANES)) for pairs in (first, second)))
        return code.add(*(self.pick(products, range(start, 2 * LANES, 2)) for start in (0, 1)))

    # What follows abbreviates llvmlite's builder.

    def at(self, base: ir.Value, index: ir.Value, size: int, offset: int = 0) -> ir.Value:
        return self.code.add(self.code.add(base, self.code.mul(index, _LONG(size))), _LONG(offset))

    def load(self, kind: ir.Type, address: ir.Value) -> ir.Value:
        return self.code.load(self.code.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, value: ir.Value, address: ir.Value) -> None:
        self.code.store(value, self.code.inttoptr(address, value.type.as_pointer()), align=1)

    def add_to(self, address: ir.Value, first: ir.Value, second: ir.Value) -> None:
        self.store(self.multiply_add(first, second, self.load(_FLOATS, address)), address)

    def multiply_add(self, first: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value:
        return self.call("llvm.fmuladd.v16f32", _FLOATS, first, second, total)

    def prefetch(self, address: ir.Value) -> None:
        ahead = self.code.inttoptr(self.code.add(address, _LONG(PREFETCH_BYTES)), _BYTE.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), ahead, _INT(0), _INT(3), _INT(1))

    def spread(self, value: ir.Value) -> ir.Value:
        vector = self.code.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, _INT(0))
        return self.code.shuffle_vector(vector, vector, _filled(_INTS, 0))

    def pick(self, vector: ir.Value, lanes: range) -> ir.Value:
        return self.code.shuffle_vector(vector, vector, ir.Constant(_INTS, list(lanes)))

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        module, signature = self.code.module, ir.FunctionType(result, [argument.type for argument in arguments])
        return self.code.call(module.globals.get(name) or ir.Function(module, signature, name), arguments)

    def variable(self, kind: ir.Type, value: ir.Value = None) -> ir.Value:
        """A new variable, which starts as `value` or as zero."""
        with self.code.goto_entry_block():
            slot = self.code.alloca(kind)
        self.code.store(ir.Constant(kind, None) if value is None else value, slot)
        return slot

    def update(self, variable: ir.Value, operation: Callable[..., ir.Value], *operands: ir.Value) -> None:
        self.code.store(operation(*operands, self.code.load(variable)), variable)

    @contextmanager
    def loop(self, start: ir.Value, end: ir.Value, step: int) -> Iterator[ir.Value]:
        code, counter = self.code, self.variable(_LONG, start)
        body, after = code.append_basic_block(), code.append_basic_block()
        code.cbranch(code.icmp_signed("<", start, end), body, after)
        code.position_at_end(body)
        yield code.load(counter)
        self.update(counter, code.add, _LONG(step))
        code.cbranch(code.icmp_signed("<", code.load(counter), end), body, after)
        code.position_at_end(after)
