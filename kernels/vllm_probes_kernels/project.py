"""Every tapped layer times every probe in one matmul, scattered into a table by KV slot."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, pointers_key
from .tiles import Hardware, Tile, terms_for, tiles_for

MOST_WIDE_SPLITS = 4  # Each split adds a whole tile to memory, so a batch that needs more takes the narrow tile.
Grid = tuple[int, int, int]  # Tiles, splits, and steps per split.


# The counts are not specialised, so no batch size causes a compilation.
@triton.jit(do_not_specialize=["num_tokens", "steps_per_split"], do_not_specialize_on_alignment=["slots_ptr"])
def project_kernel(
    hidden_ptrs,
    hidden_row_strides,
    weights_ptr,
    scales_ptr,
    slots_ptr,
    table_ptr,
    partials_ptr,
    arrivals_ptr,
    num_tokens,
    steps_per_split,
    HIDDEN: tl.constexpr,
    PROBES: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UPCAST: tl.constexpr,
):
    STEPS_PER_TAP: tl.constexpr = (HIDDEN + BLOCK_K - 1) // BLOCK_K
    PROBE_TILES: tl.constexpr = (PROBES + BLOCK_P - 1) // BLOCK_P
    WEIGHTS_ROW_STRIDE: tl.constexpr = len(hidden_ptrs) * STEPS_PER_TAP * BLOCK_K
    # Neighbouring programs share their tokens, so further probe tiles read them from L2.
    tile = tl.program_id(0)
    tokens = (tile // PROBE_TILES).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    is_token = tokens < num_tokens
    terms = (tile % PROBE_TILES).to(tl.int64) * BLOCK_P * TERMS + tl.arange(0, BLOCK_P * TERMS)
    first_step = tl.program_id(1) * steps_per_split

    products = tl.zeros((BLOCK_T, BLOCK_P * TERMS), tl.float32)
    for tap in tl.static_range(len(hidden_ptrs)):
        rows_ptr = hidden_ptrs[tap] + tokens[:, None] * hidden_row_strides[tap]
        columns_ptr = weights_ptr + terms[None, :] * WEIGHTS_ROW_STRIDE + tap * STEPS_PER_TAP * BLOCK_K
        start = first_step - tap * STEPS_PER_TAP
        for step in range(tl.maximum(start, 0), tl.minimum(start + steps_per_split, STEPS_PER_TAP)):
            k = step * BLOCK_K + tl.arange(0, BLOCK_K)
            present = is_token[:, None]
            if HIDDEN % BLOCK_K != 0:
                present = present & (k[None, :] < HIDDEN)
            x = tl.load(rows_ptr + k[None, :], present, 0.0)
            w = tl.load(columns_ptr + k[:, None])
            if UPCAST:
                x, w = x.to(tl.float32), w.to(tl.float32)
            products = tl.dot(x, w, products, input_precision="tf32x3")
    scores = tl.sum(tl.reshape(products, (BLOCK_T, BLOCK_P, TERMS)), 2)

    is_last = tl.num_programs(1) == 1
    if tl.num_programs(1) > 1:
        # The splits add up in a scratch tile. The last to arrive takes the sum and leaves zeros.
        cells = tl.arange(0, BLOCK_T)[:, None] * BLOCK_P + tl.arange(0, BLOCK_P)[None, :]
        cells_ptr = partials_ptr + tile * BLOCK_T * BLOCK_P + cells
        tl.atomic_add(cells_ptr, scores, is_token[:, None], sem="relaxed")
        tl.debug_barrier()
        is_last = tl.atomic_add(arrivals_ptr + tile, 1, sem="acq_rel") == tl.num_programs(1) - 1
        if is_last:
            scores = tl.load(cells_ptr, is_token[:, None], 0.0, volatile=True)
            tl.debug_barrier()
            tl.store(cells_ptr, 0.0, is_token[:, None])
            tl.store(arrivals_ptr + tile, 0)
    if is_last:
        probes = (tile % PROBE_TILES) * BLOCK_P + tl.arange(0, BLOCK_P)
        slots = tl.load(slots_ptr + tokens, is_token, -1).to(tl.int64)
        scores *= tl.load(scales_ptr + probes)[None, :]
        wanted = (slots[:, None] >= 0) & (probes[None, :] < PROBES)
        tl.store(table_ptr + slots[:, None] * PROBES + probes[None, :], scores, wanted)


class Tiling:
    """The kernel at one tile shape, for weights of one shape, with the scratch space that its splits need."""

    def __init__(self, tile: Tile, weights: Tensor, terms: int, hardware: Hardware) -> None:
        taps, hidden, probes = weights.shape
        self.tile_tokens, self.probe_tiles = tile.tokens, triton.cdiv(probes, tile.probes)
        self.steps = taps * triton.cdiv(hidden, tile.depth)
        self.target_programs = max(tile.programs_per_sm * hardware.sms, 1)
        self.partials = weights.new_zeros(self.target_programs, tile.tokens, tile.probes)
        self.arrivals = weights.new_zeros(self.target_programs, dtype=torch.int32)
        constants = {
            "HIDDEN": hidden,
            "PROBES": probes,
            "TERMS": terms,
            "BLOCK_T": tile.tokens,
            "BLOCK_P": tile.probes,
            "BLOCK_K": tile.depth,
            "UPCAST": not isinstance(project_kernel, triton.JITFunction),  # The interpreter cannot multiply bfloat16.
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }
        self.launcher = Launcher(project_kernel, constants)

    def count_tiles(self, num_tokens: int) -> int:
        return triton.cdiv(num_tokens, self.tile_tokens) * self.probe_tiles

    def grid(self, num_tokens: int) -> Grid:
        """A small batch splits the hidden axis to fill the GPU."""
        tiles = self.count_tiles(num_tokens)
        steps_per_split = triton.cdiv(self.steps, max(self.target_programs // tiles, 1))
        return tiles, triton.cdiv(self.steps, steps_per_split), steps_per_split


class PackedWeights:
    """Float32 weights [taps, H, probes], laid out for activations of one dtype.

    Tensor cores multiply like by like. Where it costs no time, each weight is the sum of two 16-bit
    terms, in neighbouring columns of the same matmul. With more probes it is rounded to one, which
    is as coarse as the activation that it multiplies. Each probe is scaled to at most 1 first,
    which keeps its terms inside float16's range.

    It owns the kernel's scratch space, so launches that share it must share a stream.
    """

    def __init__(self, weights: Tensor, dtype: torch.dtype, hardware: Hardware | None = None) -> None:
        self.taps, self.hidden, self.probes = weights.shape
        hardware = hardware or Hardware.of(weights.device)
        terms, tiles = terms_for(self.probes, dtype), tiles_for(self.probes, dtype, hardware)
        self.tilings = [Tiling(tile, weights, terms, hardware) for tile in tiles]

        # Padded to whole tiles of the widest shape, so that no tiling masks its loads of weights.
        widest = tiles[-1]
        padded_probes = triton.cdiv(self.probes, widest.probes) * widest.probes
        padded = weights.new_zeros(padded_probes, self.taps, triton.cdiv(self.hidden, widest.depth) * widest.depth)
        padded[: self.probes, :, : self.hidden] = weights.permute(2, 0, 1)
        padded = padded.flatten(1)
        self.scales = torch.exp2(torch.frexp(padded.abs().amax(1)).exponent.float())
        scaled = padded / self.scales[:, None]
        high = scaled.to(dtype)
        low = (scaled - high.float()).to(dtype)
        self.values = torch.stack([high, low][:terms], 1).flatten(0, 1)  # [probes * terms, K]
        self.schedules: dict[int, tuple[Tiling, Grid]] = {}  # By the number of tokens, which steps repeat.

    def tiling_for(self, num_tokens: int) -> Tiling:
        widest = self.tilings[-1]
        fills_gpu = widest.target_programs // widest.count_tiles(num_tokens) <= MOST_WIDE_SPLITS
        return widest if fills_gpu else self.tilings[0]


def project(
    hidden: Sequence[Tensor], weights: PackedWeights, slots: Tensor, table: Tensor, num_tokens: int | None = None
) -> None:
    """Sets `table[slots[t]]` to the scores of each of the first tokens t, where that slot is not negative.

    hidden: taps x [tokens, H], any strides; slots: [tokens], contiguous; table: [slots, probes], float32,
    contiguous. This runs in every engine step, so it touches each tensor as little as it can.
    """
    num_tokens = len(slots) if num_tokens is None else num_tokens
    if not num_tokens:
        return
    if (schedule := weights.schedules.get(num_tokens)) is None:
        tiling = weights.tiling_for(num_tokens)
        schedule = weights.schedules[num_tokens] = tiling, tiling.grid(num_tokens)
    _launch(*schedule, hidden, weights, slots, table, num_tokens)


def compile_tilings(weights: PackedWeights, table: Tensor) -> None:
    """Compiles each tiling for contiguous activations and int64 slots, so that no request waits. Writes no score."""
    hidden = [weights.values.new_zeros(1, weights.hidden)] * weights.taps
    no_slot = table.new_full((1,), -1, dtype=torch.int64)
    for tiling in weights.tilings:
        _launch(tiling, tiling.grid(1), hidden, weights, no_slot, table, 1)


def _launch(
    tiling: Tiling,
    grid: Grid,
    hidden: Sequence[Tensor],
    weights: PackedWeights,
    slots: Tensor,
    table: Tensor,
    num_tokens: int,
) -> None:
    assert len(hidden) == weights.taps
    row_strides, column_strides = zip(*map(Tensor.stride, hidden), strict=True)
    if set(column_strides) != {1}:
        hidden = [tap.contiguous() for tap in hidden]
        row_strides = tuple(tap.stride(0) for tap in hidden)
    tiles, splits, steps_per_split = grid
    # The other arguments belong to the weights, as the launcher does, and never change.
    key = pointers_key((*hidden, table)), row_strides, slots.dtype, num_tokens < 2**31
    tiling.launcher.launch(
        (tiles, splits, 1),
        key,
        tuple(hidden),
        row_strides,
        weights.values,
        weights.scales,
        slots,
        table,
        tiling.partials,
        tiling.arrivals,
        num_tokens,
        steps_per_split,
    )
