"""The projection's tile shapes, chosen by the number of probes and by what the GPU has room for."""

from typing import NamedTuple

import torch
import triton
from triton.runtime import driver

# The wide tile's four stages, and its barriers. An A100 has room for three, but spills registers at that size.
WIDE_SHARED_BYTES = 193 * 1024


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


def tiles_for(probes: int, terms: int, hardware: Hardware) -> list[Tile]:
    """The narrow tile, then the wide one if it applies. They have one depth, so they read the same packed weights."""
    width = min(max(triton.next_power_of_2(probes), 16 // terms), 64)
    # Four stages stay under the 99 KiB of the smallest Ampere and Ada parts.
    depth = 32 if terms == 1 else 128 if width <= 16 else 64
    # 64 tokens are the height of a Hopper warpgroup matmul.
    narrow = Tile(tokens=64, probes=width, depth=depth, warps=4, stages=4, programs_per_sm=2)
    if terms == 1 or probes <= narrow.probes or hardware.shared_bytes < WIDE_SHARED_BYTES:
        return [narrow]
    # Twice as tall and twice as wide, it loads half the bytes for each multiplication.
    return [narrow, Tile(tokens=128, probes=128, depth=depth, warps=8, stages=4, programs_per_sm=1)]
