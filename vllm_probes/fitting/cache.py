"""Keeps the shipped texts' activations on disk, by model, so that only the first fit pays for them."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ..capture.reader import Excerpt, Reader
from ..core.files import digest, write_files
from .features import require_finite

MAX_CACHE_BYTES = 4 << 30
# A fingerprint does not cover the dtype, quantisation or an adapter loaded in place. Reading one prompt again does.
MAX_RELATIVE_CHANGE = 0.03


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm-probes")
    return Path(os.environ.get("VLLM_PROBES_CACHE") or default).expanduser()


def cached_activations(reader: Reader, excerpts: Sequence[Excerpt], taps: list[int]) -> list[Tensor]:
    """Each excerpt's [tokens, taps * H] in bfloat16, cached or not, so that both give the same probes."""
    lengths = [len(token_ids) - start for token_ids, start in excerpts]
    tokens = np.array([token for token_ids, start in excerpts for token in (start, *token_ids)]).tobytes()
    name = digest(str(reader.fingerprint), str(reader.lora_fingerprint), repr(taps), tokens, length=24)
    path = cache_folder() / f"{name}.safetensors"

    def read(chosen: Sequence[Excerpt]) -> Tensor:
        found = {index: hidden.flatten(1).bfloat16().cpu() for index, hidden in reader.activations(chosen, taps)}
        return require_finite(torch.cat([found[index] for index in range(len(chosen))]))

    with contextlib.suppress(OSError, KeyError, safetensors.SafetensorError):
        kept = safetensors.torch.load_file(path)["activations"]
        fresh = read(excerpts[:1]).float()
        is_whole = kept.shape == (sum(lengths), fresh.shape[1])
        if is_whole and (kept[: len(fresh)] - fresh).norm() <= MAX_RELATIVE_CHANGE * fresh.norm():
            with contextlib.suppress(OSError):
                path.touch()
            return list(kept.split(lengths))
    everything = read(excerpts)
    try:
        if everything.nbytes <= MAX_CACHE_BYTES:
            _make_room(path.parent, everything.nbytes)
            write_files({path: safetensors.torch.save({"activations": everything})})
    except OSError as error:
        warnings.warn(f"cannot cache the background's activations ({error}); set VLLM_PROBES_CACHE", stacklevel=2)
    return list(everything.split(lengths))


def _make_room(folder: Path, size: int) -> None:
    """Removes what was used longest ago."""
    ours = folder.glob("[0-9a-f]" * 24 + ".safetensors")
    for path in sorted(ours, key=lambda path: -path.stat().st_mtime):
        if (size := size + path.stat().st_size) > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
