"""Attention over the paged cache, with the heads' norms, RoPE and the cache write in the same kernel.

A page of one head is [page_size, stride]. A program takes all the query heads that share a key head.
"""

# Triton takes annotations as instructions, so only compile-time arguments have them.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from harness.backends.fused.gpu.primitives import await_previous, is_last_to_arrive, narrow, release_next, widen


@triton.jit
def _load_heads(heads, real, positions, rotary, gain, epsilon, DIM: tl.constexpr, PADDED: tl.constexpr):
    """The heads at these addresses, normed and rotated, as float32 [heads, PADDED]."""
    d = tl.arange(0, PADDED)[None, :]
    inside = real[:, None] & (d < DIM)
    values = tl.load(heads[:, None] + d, inside, 0.0).to(tl.float32)
    if rotary is not None:
        opposite = (d + DIM // 2) % DIM
        partners = tl.load(heads[:, None] + opposite, inside, 0.0).to(tl.float32)
        if gain is not None:
            scale = tl.rsqrt(tl.sum(values * values, 1) / DIM + epsilon)[:, None]
            values *= scale * tl.load(gain + d % DIM)
            partners *= scale * tl.load(gain + opposite)
        angles = rotary + positions[:, None] * 2 * DIM + d
        partners = tl.where(d < DIM // 2, -partners, partners)
        values = values * tl.load(angles, inside, 0.0) + partners * tl.load(angles + DIM, inside, 0.0)
    return values


@triton.jit(do_not_specialize=["table_width"])
def attend(
    source,
    target,
    keys,
    values,
    table,
    starts,
    positions,
    rotary,
    query_gain,
    key_gain,
    partials,
    counters,
    epsilon,
    scaling,
    key_scale,
    value_scale,
    table_width,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    STORE: tl.constexpr,
    READ: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A program takes TOKENS tokens of one sequence. Prefill launches it to STORE and then to READ; decode does both.

    In decode, up to SPLITS programs share the context, and the last merges their parts.
    """
    release_next(OVERLAP)
    part, head, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    stride: tl.constexpr = (DIM + 15) // 16 * 16
    width: tl.constexpr = HEADS * (GROUP + 2) * DIM
    d = tl.arange(0, PADDED)[None, :]
    pages = table + sequence * table_width
    await_previous(OVERLAP)
    if STORE and READ:
        row, count = sequence, 1
    else:
        row = tl.load(starts + sequence) + part * TOKENS
        count = tl.minimum(tl.load(starts + sequence + 1) - row, TOKENS)
        if count <= 0:
            return
    position = tl.load(positions + row)
    first = tl.maximum(position - WINDOW + 1, 0) // BLOCK if WINDOW > 0 else 0
    end = (position + count - 1) // BLOCK + 1
    new_tokens = count
    if SPLITS > 1:
        share = tl.cdiv(end - first, SPLITS)
        parts = tl.cdiv(end - first, share)
        if part >= parts:
            return
        first += part * share
        end = tl.minimum(end, first + share)
        new_tokens = tl.where(part == parts - 1, count, 0)  # only the last part reads the new token

    r = tl.arange(0, ROWS)
    token, query_head = r // GROUP, head * GROUP + r % GROUP
    if READ:
        queries = source + (row + token) * width + query_head * DIM
        q = _load_heads(queries, token < count, position + token, rotary, query_gain, epsilon, DIM, PADDED)
        q = q.to(tl.float16 if keys.dtype.element_ty.primitive_bitwidth == 8 else keys.dtype.element_ty)
    if STORE:
        t = tl.arange(0, TOKENS)
        real, at = t < new_tokens, position + t
        new = source + (row + t) * width + (HEADS * GROUP + head) * DIM
        new_key = _load_heads(new, real, at, rotary, key_gain, epsilon, DIM, PADDED)
        new_value = _load_heads(new + HEADS * DIM, real, at, None, None, epsilon, DIM, PADDED)
        slots = ((tl.load(pages + at // PAGE, real, 0).to(tl.int64) * HEADS + head) * PAGE + at % PAGE) * stride
        written = real[:, None] & (d < DIM)
        tl.store(keys + slots[:, None] + d, narrow(new_key / key_scale, keys.dtype.element_ty), written)
        tl.store(values + slots[:, None] + d, narrow(new_value / value_scale, keys.dtype.element_ty), written)
        tl.debug_barrier()
    if READ:
        best = tl.full((ROWS,), -1e30, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
        sums = tl.zeros((ROWS, PADDED), tl.float32)
        for block in range(first, end):
            seen = block * BLOCK + tl.arange(0, BLOCK)
            page = tl.load(pages + block * BLOCK // PAGE).to(tl.int64)
            places = ((page * HEADS + head) * PAGE + seen[:, None] % PAGE) * stride + d
            stored = (seen[:, None] < position + count) & (d < stride)
            k, v = widen(tl.load(keys + places, stored, 0.0)), widen(tl.load(values + places, stored, 0.0))
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scaling * key_scale * 1.4426950409)
            distance = (position + token)[:, None] - seen[None, :]
            visible = (distance >= 0) & (distance < WINDOW) if WINDOW > 0 else distance >= 0
            scores = tl.where(visible, scores, float("-inf"))
            highest = tl.maximum(best, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - highest[:, None]), tl.exp2(best - highest)
            total = total * fade + tl.sum(weights, 1)
            sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
            best = highest
        sums *= (value_scale / tl.maximum(total, 1e-30))[:, None]

        outputs = target + ((row + token) * HEADS * GROUP + query_head)[:, None] * DIM + d
        wanted = (token < count)[:, None] & (d < DIM)
        if SPLITS == 1:  # noqa: SIM114 (settled when compiling, and then there are no parts)
            tl.store(outputs, sums.to(target.dtype.element_ty), wanted)
        elif parts == 1:
            tl.store(outputs, sums.to(target.dtype.element_ty), wanted)
        else:
            shared = (sequence * HEADS + head) * GROUP
            mine = partials + ((shared + r) * SPLITS + part) * (PADDED + 4)
            tl.store(mine[:, None] + d, sums, (r < GROUP)[:, None])
            tl.store(mine + PADDED, best + tl.log2(tl.maximum(total, 1e-30)), r < GROUP)
            if is_last_to_arrive(counters + sequence * HEADS + head, parts):
                _merge_parts(partials, target, shared, parts, GROUP, PADDED_GROUP, DIM, PADDED, SPLITS)


@triton.jit
def _merge_parts(
    partials,
    target,
    first_head,
    parts,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Weigh each part's output by its share of the softmax, whose logarithm follows it."""
    g, s, d = (
        tl.arange(0, ROWS)[:, None, None],
        tl.arange(0, SPLITS)[None, :, None],
        tl.arange(0, PADDED)[None, None, :],
    )
    stored = partials + ((first_head + g % GROUP) * SPLITS + s) * (PADDED + 4)
    logs = tl.load(stored + PADDED, s < parts, float("-inf"), cache_modifier=".cg")
    outputs = tl.load(stored + d, s < parts, 0.0, cache_modifier=".cg")
    shares = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
    merged = tl.sum(outputs * shares, 1, keep_dims=True) / tl.sum(shares, 1, keep_dims=True)
    tl.store(target + (first_head + g) * DIM + d, merged.to(target.dtype.element_ty), (g < GROUP) & (d < DIM))
