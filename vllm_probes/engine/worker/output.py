"""Brings a step's scores to the host together with its tokens."""

from dataclasses import fields
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import async_copy_to_np, stream

from ...request.tasks import StepScores
from ..wire import ScoredOutput

_stock_fields = attrgetter(*(field.name for field in fields(ModelRunnerOutput)))


class AsyncScoredOutput(AsyncModelRunnerOutput):
    """vLLM's event covers the scores: its copies wait for our kernels, and ours go ahead on the same stream."""

    inner: AsyncModelRunnerOutput

    def __init__(
        self,
        finished: list[str],
        counts: list[int],
        sources: tuple[np.ndarray | Tensor | None, Tensor | None, Tensor | None],
        spare_blocks: range,
        main: torch.Stream,
        copy: torch.Stream,
    ) -> None:
        """`sources` are the arrays of `StepScores`. Tensors are still on the device."""
        self.sources = sources  # Held, or their memory could be reused before the copy runs.
        rows, tokens, token_starts = [
            source if source is None or isinstance(source, np.ndarray) else _copied(source, main, copy)
            for source in sources
        ]
        self.scores = StepScores(finished, counts, rows, tokens, token_starts, spare_blocks)

    @override
    def get_output(self) -> ModelRunnerOutput:
        output = ScoredOutput(*_stock_fields(self.inner.get_output()))
        output.scores = self.scores
        return output

    @override
    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.inner.get_kv_connector_output()


def _copied(source: Tensor, main: torch.Stream, copy: torch.Stream) -> np.ndarray:
    with stream(copy, main):
        copy.wait_stream(main)
        return async_copy_to_np(source)
