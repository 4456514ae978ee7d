"""Keeps activations on disk, so that a fit reads each row with the model once, and the background once a model."""

import contextlib
import os
import warnings
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ..capture.reader import Excerpt, Reader
from ..core.files import digest, write_files
from ..core.fingerprint import Fingerprint
from ..core.provenance import CANARY_TEXTS

MAX_CACHE_BYTES = 4 << 30
# A fingerprint does not cover the dtype, quantisation or an adapter loaded in place. Reading one prompt again does.
MAX_RELATIVE_CHANGE = 0.03
_NAME_LENGTH = 24


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm-probes")
    return Path(os.environ.get("VLLM_PROBES_CACHE") or default).expanduser()


class CachingReader(Reader):
    """Answers from the files that `keep` wrote, and else asks the model.

    Activations are in bfloat16 either way, so that both give the same probes.
    """

    def __init__(self, reader: Reader) -> None:
        self.reader, self.config, self.renderer = reader, reader.config, reader.renderer
        self.max_length, self.lora_fingerprint, self.device = reader.max_length, reader.lora_fingerprint, reader.device
        self.paths: dict[str, Path] = {}  # By the digest of an excerpt and its taps.

    @property
    def fingerprint(self) -> Fingerprint:
        return self.reader.fingerprint

    def activations(self, excerpts: Sequence[Excerpt], taps: list[int]) -> Iterator[tuple[int, Tensor]]:
        missing = []
        for index, excerpt in enumerate(excerpts):
            if (hidden := _load(self.paths.get(_key(excerpt, taps)))) is None:
                missing.append(index)
            else:
                yield index, hidden.to(self.device)
        for place, hidden in self.reader.activations([excerpts[index] for index in missing], taps) if missing else ():
            yield missing[place], hidden.bfloat16()

    def keep(self, excerpts: Sequence[Excerpt], taps: list[int], folder: Path, room: int) -> None:
        """Reads those that have no file yet into the folder, which then holds at most `room` bytes."""
        try:
            version, wanted, size = self._version(taps, folder), {}, 0
            for key, excerpt in {_key(excerpt, taps): excerpt for excerpt in excerpts}.items():
                needed = 2 * (len(excerpt.token_ids) - excerpt.start) * len(taps) * self.width
                if key not in self.paths and size + needed <= room:
                    wanted[key], size = excerpt, size + needed
            self._fill(wanted, taps, {key: _path(folder, version, key) for key in wanted})
            _evict(folder, room)
        except OSError as error:
            warnings.warn(f"cannot cache activations in {folder} ({error}); set VLLM_PROBES_CACHE", stacklevel=2)

    def _fill(self, excerpts: dict[str, Excerpt], taps: list[int], paths: dict[str, Path]) -> None:
        for key, path in paths.items():
            if _load(path) is not None:
                path.touch()
                self.paths[key] = path
        missing = [key for key in excerpts if key not in self.paths]
        for index, hidden in self.activations([excerpts[key] for key in missing], taps):
            _save(paths[missing[index]], hidden)
            self.paths[missing[index]] = paths[missing[index]]

    def _version(self, taps: list[int], folder: Path) -> str:
        """Part of each file's name. It changes when the model no longer gives what it gave."""
        model = str(self.fingerprint), str(self.lora_fingerprint), repr(taps)
        canary = Excerpt(token_ids := self.renderer.canary(CANARY_TEXTS[1]).token_ids, len(token_ids) // 2)
        ((_, fresh),) = self.reader.activations([canary], taps)
        fresh, kept = fresh.float().cpu(), _load(path := _path(folder, *model))
        if kept is None or kept.shape != fresh.shape or not (kept - fresh).norm() <= MAX_RELATIVE_CHANGE * fresh.norm():
            _save(path, kept := fresh)
        path.touch()
        return digest(*model, kept.numpy().tobytes())


def _key(excerpt: Excerpt, taps: list[int]) -> str:
    return digest(repr((taps, excerpt.start)), array("I", excerpt.token_ids).tobytes(), length=_NAME_LENGTH)


def _path(folder: Path, *parts: str) -> Path:
    return folder / f"{digest(*parts, length=_NAME_LENGTH)}.safetensors"


def _load(path: Path | None) -> Tensor | None:
    """None if the file is missing or damaged. Another fit may have evicted it."""
    with contextlib.suppress(OSError, KeyError, safetensors.SafetensorError):
        return safetensors.torch.load_file(path)["activations"] if path else None
    return None


def _save(path: Path, hidden: Tensor) -> None:
    write_files({path: safetensors.torch.save({"activations": hidden.contiguous().cpu()})})


def _evict(folder: Path, room: int) -> None:
    """Removes what was used longest ago."""
    ours = {path: path.stat() for path in folder.glob("[0-9a-f]" * _NAME_LENGTH + ".safetensors")}
    for path in sorted(ours, key=lambda path: -ours[path].st_mtime):
        if (room := room - ours[path].st_size) < 0:
            path.unlink(missing_ok=True)
