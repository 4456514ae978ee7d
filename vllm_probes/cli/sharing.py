"""Whether several copies of a model fit in memory at once."""

import psutil
import torch

from ..core.fingerprint import checkpoint_files
from .serve import settings_named

COPIES = 3  # Two servers, and Transformers.
PROCESS_BYTES = 2 << 30


def flags_for_sharing(model: str, flags: list[str]) -> list[str] | None:
    """What a server needs in order to leave room for the others, or None if they must take turns."""
    given = settings_named(flags)
    if "revision" in given or not (weights := sum(file.stat().st_size for file in checkpoint_files(model))):
        return None
    if psutil.virtual_memory().available < COPIES * (2 * weights + 2 * PROCESS_BYTES):
        return None
    if not torch.cuda.is_available():
        return []
    quarter = torch.cuda.mem_get_info()[0] // 4
    if given & {"gpu_memory_utilization", "kv_cache_memory_bytes"} or COPIES * (weights + PROCESS_BYTES) > quarter:
        return None
    # A stated cache size also skips vLLM's memory profiling, which another process would disturb.
    own = ["--gpu-memory-utilization", "0.25", "--kv-cache-memory-bytes", str(quarter)]
    return own if "max_model_len" in given else [*own, "--max-model-len", "auto"]
