"""Pools per-token scores over stretches of prompts, through the KV cache's block table."""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, pointers_key
from .reference import REGION_FIELDS

_REGION_FIELDS = tl.constexpr(REGION_FIELDS)


@triton.jit
def _load_scores(table_ptr, blocks_ptr, positions, present, columns, COLUMNS: tl.constexpr, KV_BLOCK: tl.constexpr):
    blocks = tl.load(blocks_ptr + positions // KV_BLOCK, present, 0).to(tl.int64)
    slots = blocks * KV_BLOCK + positions % KV_BLOCK
    wanted = present[:, None] & (columns[None, :] < COLUMNS)
    return tl.load(table_ptr + slots[:, None] * COLUMNS + columns[None, :], wanted, 0.0)


@triton.jit
def _sigmoids(table_ptr, blocks_ptr, positions, present, focus, COLUMNS: tl.constexpr, KV_BLOCK: tl.constexpr):
    logits = _load_scores(table_ptr, blocks_ptr, positions, present, focus + tl.arange(0, 1), COLUMNS, KV_BLOCK)
    return tl.where(present[:, None], tl.sigmoid(logits), 0.0)


@triton.jit
def _weights(sigmoids, offsets, present, fade_tokens, floor):
    """See `reference.focus_weights`. The offsets count from the region's start."""
    fade = tl.minimum(offsets + 1, fade_tokens) / fade_tokens
    return tl.where(present[:, None], sigmoids * fade[:, None] + floor, 0.0)


@triton.jit
def _best_sum(best, total, change, is_full):
    """A window's sum is the running total of what enters it less what leaves."""
    sums = total[None, :] + tl.cumsum(change, 0)
    return tl.maximum(best, tl.max(tl.where(is_full[:, None], sums, float("-inf")), 0))


@triton.jit(do_not_specialize=["block_table_row_stride"])
def pool_kernel(
    table_ptr,
    block_table_ptr,
    regions_ptr,
    pooled_ptr,
    block_table_row_stride,
    COLUMNS: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    region = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    fields_ptr = regions_ptr + region * _REGION_FIELDS
    row = tl.load(fields_ptr).to(tl.int64)
    start = tl.load(fields_ptr + 1)
    end = tl.load(fields_ptr + 2)
    window = tl.minimum(tl.load(fields_ptr + 3), end - start)
    focus = tl.load(fields_ptr + 4)
    shortness = tl.load(fields_ptr + 5) / (end - start)
    header_start = tl.load(fields_ptr + 6)
    header_end = tl.load(fields_ptr + 7)
    blocks_ptr = block_table_ptr + row * block_table_row_stride

    floor = shortness * shortness * shortness
    fade_tokens = tl.where(window < end - start, window, 1)
    total, best = tl.zeros((BLOCK_C,), tl.float32), tl.full((BLOCK_C,), float("-inf"), tl.float32)
    total_weight, best_weight, mass = tl.zeros((1,), tl.float32), tl.zeros((1,), tl.float32), tl.zeros((1,), tl.float32)
    for first in range(start, end, BLOCK_T):
        positions = first + tl.arange(0, BLOCK_T)
        enters = positions < end
        leaves = enters & (positions - window >= start)
        is_full = enters & (positions - start + 1 >= window)
        entering = _load_scores(table_ptr, blocks_ptr, positions, enters, columns, COLUMNS, KV_BLOCK)
        leaving = _load_scores(table_ptr, blocks_ptr, positions - window, leaves, columns, COLUMNS, KV_BLOCK)
        if focus >= 0:
            sigmoids = _sigmoids(table_ptr, blocks_ptr, positions, enters, focus, COLUMNS, KV_BLOCK)
            earlier = _sigmoids(table_ptr, blocks_ptr, positions - window, leaves, focus, COLUMNS, KV_BLOCK)
            gained = _weights(sigmoids, positions - start, enters, fade_tokens, floor)
            lost = _weights(earlier, positions - window - start, leaves, fade_tokens, floor)
            entering *= gained
            leaving *= lost
            best_weight = _best_sum(best_weight, total_weight, gained - lost, is_full)
            total_weight += tl.sum(gained - lost, 0)
            mass += tl.sum(sigmoids, 0)
        best = _best_sum(best, total, entering - leaving, is_full)
        total += tl.sum(entering - leaving, 0)
    # A maximum skips NaN, but the total keeps it: a broken token must not pass as a low score.
    best = tl.where(tl.abs(total) < float("inf"), best, float("nan"))
    pooled = tl.where(columns == focus, mass, best / tl.where(focus >= 0, best_weight, window))

    for first in range(header_start, header_end, BLOCK_T):
        positions = first + tl.arange(0, BLOCK_T)
        header = _load_scores(table_ptr, blocks_ptr, positions, positions < header_end, columns, COLUMNS, KV_BLOCK)
        pooled += tl.sum(header, 0) / (header_end - header_start)
    tl.store(pooled_ptr + region * COLUMNS + columns, pooled, columns < COLUMNS)


@cache
def pool_launcher(columns: int, block_size: int) -> Launcher:
    # Eight columns are one 32-byte sector of a row; more columns make more programs.
    # There is no tile of two, which spills a register on sm_80.
    block_c = 1 if columns == 1 else 4 if columns <= 4 else 8
    constants = {"COLUMNS": columns, "KV_BLOCK": block_size, "BLOCK_T": 256, "BLOCK_C": block_c, "num_warps": 8}
    return Launcher(pool_kernel, constants)


def pool(
    table: Tensor,
    block_table: Tensor,
    block_size: int,
    regions: Tensor,
    count: int | None = None,
    pooled: Tensor | None = None,
) -> Tensor:
    """One value for each of the first regions and each column, as `reference.pool_region` defines it.

    regions: [regions, REGION_FIELDS] int32, each with start < end.
    `mean` pooling is a window as long as the region; `last` is a region of one token.
    pooled: [at least count, columns], to write into. All but the block table are contiguous.
    """
    count = regions.shape[0] if count is None else count
    columns, (row_stride, column_stride) = table.shape[1], block_table.stride()
    assert column_stride == 1 and table.is_contiguous() and regions.is_contiguous()
    pooled = table.new_empty(count, columns) if pooled is None else pooled
    launcher, tensors = pool_launcher(columns, block_size), (table, block_table, regions, pooled)
    grid = count, -(-columns // launcher.constants["BLOCK_C"]), 1
    launcher.launch(grid, (pointers_key(tensors), row_stride < 2**31), *tensors, row_stride)
    return pooled
