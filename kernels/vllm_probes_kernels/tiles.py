"""The projection's tile shapes, chosen by the number of probes and by what the GPU has room for."""

from typing import NamedTuple

import torch
import triton
from triton.runtime import driver

# Up to this many probes, reading the activations takes longer than multiplying them by two terms a weight.
MOST_TWO_TERM_PROBES = 32
BARRIER_BYTES = 1024


class Hardware(NamedTuple):
    sms: int  # Multiprocessors.
    shared_bytes: int  # The most that one program may use.

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type != "cuda":
            return cls(0, 0)  # The interpreter runs programs in turn, so it has nothing to fill.
        properties = driver.active.utils.get_device_properties(device.index)
        return cls(properties["multiprocessor_count"], properties["max_shared_mem"])


class Tile(NamedTuple):
    """One program's share: `tokens` by `probes` scores, summed over `depth` features a step."""

    tokens: int
    probes: int
    depth: int
    warps: int
    stages: int
    programs_per_sm: int  # As many as fit an H100's shared memory.


def terms_for(probes: int, dtype: torch.dtype) -> int:
    """How many numbers of the activations' dtype stand for one weight."""
    return 2 if dtype.itemsize == 2 and probes <= MOST_TWO_TERM_PROBES else 1


def tiles_for(probes: int, dtype: torch.dtype, hardware: Hardware) -> list[Tile]:
    """The narrow tile, then a wide one if it applies. They have one depth, so they read the same packed weights."""
    is_half = dtype.itemsize == 2
    width = min(max(triton.next_power_of_2(probes), 16 // terms_for(probes, dtype)), 64)
    # Four stages stay under the 99 KiB of the smallest Ampere and Ada parts.
    depth = 32 if not is_half else 128 if width <= 16 else 64
    # 64 tokens are the height of a Hopper warpgroup matmul.
    narrow = Tile(tokens=64, probes=width, depth=depth, warps=4, stages=4, programs_per_sm=2)
    if not is_half or probes <= narrow.probes:
        return [narrow]
    # A larger tile loads fewer bytes for each multiplication. The largest is used only if it adds no padding.
    widths = (256, 128) if triton.cdiv(probes, 128) % 2 == 0 else (128,)
    wide = [Tile(tokens=128, probes=each, depth=depth, warps=8, stages=4, programs_per_sm=1) for each in widths]
    return [narrow, *[tile for tile in wide if shared_bytes(tile, dtype) <= hardware.shared_bytes][:1]]


def shared_bytes(tile: Tile, dtype: torch.dtype) -> int:
    """With one term a weight."""
    return tile.stages * (tile.tokens + tile.probes) * tile.depth * dtype.itemsize + BARRIER_BYTES
