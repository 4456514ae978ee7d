"""Prompts of our own, and how either of vLLM's engines runs one."""

import secrets
from dataclasses import dataclass

import numpy as np
from vllm import SamplingParams
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from ...request.call import CALL, Call
from ...request.tasks import Capture, Errand, Pool
from .origins import mark


@dataclass
class Trial:
    prompt: EngineInput
    lora: LoRARequest | None = None
    errand: Errand | None = None
    call: Call | None = None  # Instead of an errand, to be routed like a client's.
    max_tokens: int = 1
    output: RequestOutput | None = None

    @classmethod
    def of(cls, prompt: EngineInput, task: Pool | Capture, lora: LoRARequest | None = None) -> "Trial":
        return cls(mark(prompt, errand := Errand(task)), lora, errand)

    @property
    def rows(self) -> np.ndarray:
        """Flat."""
        return np.frombuffer(self.errand.rows if self.errand else b"", np.float32)

    async def run_async(self, engine: AsyncLLM, data_parallel_rank: int | None = None) -> None:
        token = CALL.set(self.call)
        try:
            async for output in engine.generate(
                self.prompt, self._params(), _new_id(), lora_request=self.lora, data_parallel_rank=data_parallel_rank
            ):
                self.output = output
        finally:
            CALL.reset(token)

    def run(self, engine: LLMEngine) -> None:
        """The engine must be idle."""
        token = CALL.set(self.call)
        try:
            engine.add_request(_new_id(), self.prompt, self._params(), lora_request=self.lora)
        finally:
            CALL.reset(token)
        while engine.has_unfinished_requests():
            for output in engine.step():
                self.output = output if isinstance(output, RequestOutput) else None

    def _params(self) -> SamplingParams:
        return SamplingParams(max_tokens=self.max_tokens, temperature=0, ignore_eos=True)


def _new_id() -> str:
    return f"probes-{secrets.token_hex(8)}"
