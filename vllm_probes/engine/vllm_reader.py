"""Reads prompts with vLLM itself, so that probes are fitted on the activations that will be served."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import override

import msgspec
import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.renderers.registry import renderer_from_config
from vllm.renderers.types import ChatTemplateConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

from ..capture.reader import Excerpt, Prompt, Reader
from ..core.files import read_json
from ..core.fingerprint import Fingerprint, adapter_fingerprint, checkpoint_fingerprint, local_folder
from ..core.provenance import DEFAULT_CANARY_TOLERANCE
from ..request.tasks import Capture, Pool
from .frontend.canaries import step_trials
from .frontend.front_end import FrontEnd
from .frontend.harmony import renderer_for
from .frontend.rendering import EngineRenderer
from .frontend.trials import Trial
from .settings import SETTINGS_KEY

IN_FLIGHT_BYTES = 1 << 30


class _AdapterConfig(msgspec.Struct):
    r: int


def load_renderer(model: ModelConfig, chat_template: str | None) -> EngineRenderer:
    """With no engine."""
    config = VllmConfig(model_config=model)
    engine = renderer_from_config(config)
    engine.set_chat_template_config(ChatTemplateConfig(chat_template))
    return renderer_for(engine, config)


class VllmReader(Reader):
    renderer: EngineRenderer

    def __init__(self, model: str, flags: list[str], lora: str | None = None, chat_template: str | None = None) -> None:
        """`flags` are `vllm serve`'s engine flags, with probes turned on. The engine starts on first use."""
        parsed = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm")).parse_args(
            ["--model", model, *flags]
        )
        self.arguments = AsyncEngineArgs.from_cli_args(parsed)
        self.arguments.disable_log_stats = True
        self.model_config = self.arguments.create_model_config()
        self.config, self.renderer = self.model_config.hf_config, load_renderer(self.model_config, chat_template)
        self.max_length = self.model_config.max_model_len - 1  # The engine wants room for one output token.
        self.lora = None
        if lora:
            folder = local_folder(lora, ["adapter_*"])
            self.lora, self.lora_fingerprint = LoRARequest("adapter", 1, str(folder)), adapter_fingerprint(lora)
            rank = read_json(folder / "adapter_config.json", _AdapterConfig).r
            self.arguments.enable_lora = True
            self.arguments.max_lora_rank = max(self.arguments.max_lora_rank, 1 << (rank - 1).bit_length())
        self.loop = asyncio.new_event_loop()
        self.engine: AsyncLLM | None = None
        self.taps: list[int] = []
        self.weights = b""

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return checkpoint_fingerprint(
            self.model_config.model_weights or self.model_config.model,
            self.config,
            self.renderer,
            self.model_config.revision,
            self.arguments.download_dir,
        )

    @override
    def activations(self, excerpts: Sequence[Excerpt], taps: list[int]) -> Iterator[tuple[int, Tensor]]:
        engine, positions = self._start(taps)
        for index, flat in self._run(engine, [(token_ids, Capture(start)) for token_ids, start in excerpts]):
            count = len(excerpts[index].token_ids) - excerpts[index].start
            yield index, torch.tensor(flat.reshape(-1, len(self.taps), self.width)[:count, positions])

    @override
    def scores(
        self, prompts: Sequence[Prompt], taps: list[int], weights: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        engine, positions = self._start(taps)
        padded = np.zeros((len(self.taps), *weights.shape[1:]), np.float32)
        padded[positions] = weights
        if (serialized := safetensors.numpy.save({"weights": padded})) != self.weights:
            self.weights = serialized
            self.loop.run_until_complete(engine.collective_rpc("set_probe_weights", args=(serialized,)))
            self.loop.run_until_complete(
                engine.reset_prefix_cache(reset_connector=engine.vllm_config.kv_transfer_config is not None)
            )
        for index, flat in self._run(engine, [(token_ids, Pool(regions)) for token_ids, regions in prompts]):
            yield index, flat.reshape(-1, weights.shape[2])

    @override
    def close(self) -> None:
        if self.engine is not None:
            self.engine.shutdown()
            self.loop.run_until_complete(asyncio.sleep(0))  # Lets its tasks see that they were cancelled.
            self.engine, self.weights = None, b""

    def _start(self, taps: list[int]) -> tuple[AsyncLLM, list[int]]:
        """Also returns where these taps are among the engine's. Taps are compiled in, so others need a new engine."""
        if self.engine is None or not set(taps) <= set(self.taps):
            self.close()
            self.taps = self.arguments.additional_config[SETTINGS_KEY]["taps"] = sorted(taps)
            stdout = os.dup(1)
            os.dup2(2, 1)  # The engine's processes inherit this. Our stdout is for results.
            try:
                self.engine = AsyncLLM.from_engine_args(self.arguments)
            finally:
                os.dup2(stdout, 1)
                os.close(stdout)
            FrontEnd(self.engine)
            for trial in step_trials(self.engine.vllm_config, self.renderer, DEFAULT_CANARY_TOLERANCE):
                self.loop.run_until_complete(trial.run_async(self.engine))
        return self.engine, [self.taps.index(tap) for tap in taps]

    def _run(
        self, engine: AsyncLLM, prompts: Sequence[tuple[Sequence[int], Pool | Capture]]
    ) -> Iterator[tuple[int, np.ndarray]]:
        async def read(index: int, token_ids: Sequence[int], task: Pool | Capture) -> tuple[int, np.ndarray]:
            await (trial := Trial.of(self.renderer.engine_input(token_ids), task, self.lora)).run_async(engine)
            return index, trial.rows

        config = engine.vllm_config
        in_flight = 2 * config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size
        pending: dict[asyncio.Task[tuple[int, np.ndarray]], int] = {}  # With the bytes that each will bring.
        with self.progress(len(prompts)) as progress:
            for index, (token_ids, task) in enumerate(prompts):
                size = (
                    4 * self.width * len(self.taps) * (len(token_ids) - task.start) if isinstance(task, Capture) else 0
                )
                pending[self.loop.create_task(read(index, token_ids, task))] = size
                while pending and (
                    len(pending) >= in_flight or sum(pending.values()) > IN_FLIGHT_BYTES or index == len(prompts) - 1
                ):
                    done, _ = self.loop.run_until_complete(asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED))
                    for finished in done:
                        del pending[finished]
                        yield finished.result()
                    progress.update(len(done))
