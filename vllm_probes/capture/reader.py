"""The two things that fitting and scoring ask of a model, whichever engine runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from vllm_probes_kernels.reference import token_scores

from ..core.fingerprint import Fingerprint
from ..core.pooling import pool_regions
from ..core.regions import Region, extent
from ..core.renderer import Renderer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Excerpt(NamedTuple):
    """The tokens from `start` on are wanted; those before are their context."""

    token_ids: Sequence[int]
    start: int


class Prompt(NamedTuple):
    token_ids: Sequence[int]
    regions: list[Region]

    @property
    def excerpt(self) -> Excerpt:
        start, end = extent(self.regions)
        return Excerpt(self.token_ids[:end], start)


class Reader(ABC):
    config: "PreTrainedConfig"
    renderer: Renderer
    max_length: int
    lora_fingerprint: str | None = None
    device = torch.device("cpu")  # Where fitting does its linear algebra.
    shows_progress = False

    @property
    def num_layers(self) -> int:
        return self.config.get_text_config().num_hidden_layers

    @property
    def width(self) -> int:
        return self.config.get_text_config().hidden_size

    @property
    @abstractmethod
    def fingerprint(self) -> Fingerprint: ...

    @abstractmethod
    def activations(self, excerpts: Sequence[Excerpt], taps: list[int]) -> Iterator[tuple[int, Tensor]]:
        """In any order: an excerpt's index, and its tokens' activations, [tokens, taps, H]."""

    def scores(
        self, prompts: Sequence[Prompt], taps: list[int], weights: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Likewise, a prompt's pooled regions, [regions, columns], for weights [taps, H, columns]."""
        on_device, excerpts = torch.tensor(weights, device=self.device), [prompt.excerpt for prompt in prompts]
        for index, hidden in self.activations(excerpts, taps):
            by_token = token_scores(hidden.unbind(1), on_device)
            yield index, pool_regions(by_token, prompts[index].regions, excerpts[index].start)

    def progress(self, total: int) -> tqdm:
        hidden = None if self.shows_progress else True  # None hides it unless stderr is a terminal.
        return tqdm(total=total, desc="Reading", unit=" prompts", disable=hidden, delay=1, mininterval=1, leave=False)

    def close(self) -> None:  # noqa: B027
        pass
