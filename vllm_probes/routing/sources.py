"""Where a policy's probes and steering vectors come from."""

import logging
import re
from functools import cache
from pathlib import Path

import numpy as np

from ..core.files import read_arrays
from ..core.spec import ProbeSpec
from ..core.storage import RECORD, WEIGHTS, load_probes

logger = logging.getLogger("vllm.probes")
Probes = dict[str, ProbeSpec]
Vectors = dict[int, np.ndarray]  # Layer to direction.


class Sources:
    """Reads each folder and file once, however many tenants name it."""

    def __init__(self) -> None:
        self._probes: dict[Path, Probes] = {}
        self._vectors: dict[Path, Vectors] = {}

    def probes(self, folder: Path) -> Probes:
        if (key := folder.resolve()) not in self._probes:
            self._probes[key] = load_probes(folder)
        return self._probes[key]

    def vectors(self, path: Path) -> Vectors:
        if (key := path.resolve()) not in self._vectors:
            arrays = read_arrays(path)
            if not arrays or not all(name.isdecimal() and np.isfinite(array).all() for name, array in arrays.items()):
                raise ValueError(f"{path} must hold finite tensors, each keyed by its layer's index")
            self._vectors[key] = {int(name): array.astype(np.float32) for name, array in arrays.items()}
        return self._vectors[key]


def probes_folder(place: str, beside: Path) -> Path:
    return _hub_folder(place) if place.startswith("hf://") else beside / Path(place).expanduser()


@cache
def _hub_folder(place: str) -> Path:
    """Once a process. A branch that was resolved again at each edit would let replicas drift apart."""
    from huggingface_hub import snapshot_download  # Slow to import, and most policies do not need it.

    match = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:/([^@]+))?(?:@(.+))?", place)
    if not match:
        raise ValueError(f"probes: expected hf://org/repo[/folder][@revision], not {place!r}")
    repo, folder, revision = match.groups()
    try:
        snapshot = Path(snapshot_download(repo, revision=revision, allow_patterns=[f"*/{RECORD}", f"*/{WEIGHTS}"]))
    except Exception as error:  # The Hub client raises its own, its HTTP library's and the system's errors.
        raise ValueError(f"probes: cannot download {place}: {error}") from None
    logger.info("vllm-probes: %s is commit %s until the next restart", place, snapshot.name)
    return snapshot / (folder or "")
