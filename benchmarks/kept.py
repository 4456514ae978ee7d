"""A model whose activations are kept on disk, so that a second run, or a changed recipe, reads only what is new."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from vllm_probes.capture.reader import Excerpt, Reader
from vllm_probes.fitting.cache import CachingReader


class KeptActivations(CachingReader):
    def __init__(self, reader: Reader, folder: Path) -> None:
        super().__init__(reader)
        folder.mkdir(parents=True, exist_ok=True)
        self.files, self.folder, self.room = CachingReader(reader), folder, shutil.disk_usage(folder).total

    def activations(self, excerpts: Sequence[Excerpt], taps: list[int]) -> Iterator[tuple[int, Tensor]]:
        self.files.keep(excerpts, taps, self.folder, self.room)
        return self.files.activations(excerpts, taps)
