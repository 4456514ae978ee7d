"""Brings a step's scores to the host together with its tokens."""

from dataclasses import fields
from operator import attrgetter
from typing import override

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import async_copy_to_np, stream

from ...request.tasks import StepScores
from ..wire import ScoredOutput

_stock_fields = attrgetter(*(field.name for field in fields(ModelRunnerOutput)))


class AsyncScoredOutput(AsyncModelRunnerOutput):
    """vLLM's event covers the scores: its copies wait for our kernels, and ours go ahead on the same stream."""

    inner: AsyncModelRunnerOutput
    scores: StepScores

    def __init__(self, main: torch.Stream, copy: torch.Stream) -> None:
        self.main, self.copy = main, copy
        self.sources: list[Tensor] = []  # Held, or their memory could be reused before the copy runs.

    def copied(self, source: Tensor) -> np.ndarray:
        """It is filled by the time that `get_output` returns."""
        self.sources.append(source)
        with stream(self.copy, self.main):
            self.copy.wait_stream(self.main)
            return async_copy_to_np(source)

    @override
    def get_output(self) -> ModelRunnerOutput:
        output = ScoredOutput(*_stock_fields(self.inner.get_output()))
        output.scores = self.scores
        return output

    @override
    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.inner.get_kv_connector_output()
