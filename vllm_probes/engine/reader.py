"""Reads prompts with vLLM itself, so that probes are fitted on the activations that will be served."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

from ..capture.reader import Excerpt, Prompt, Reader
from ..core.files import read_json
from ..core.fingerprint import Fingerprint, adapter_fingerprint, checkpoint_fingerprint, local_folder
from ..core.readout import token_regions
from .canaries import Trial, run_trial
from .exchange import Exchange
from .front_end import FrontEnd, load_template
from .outputs import RoutingOutputProcessor
from .settings import SETTINGS_KEY


class VllmReader(Reader):
    def __init__(self, model: str, flags: list[str], lora: str | None = None, chat_template: str | None = None) -> None:
        """`flags` are `vllm serve`'s engine flags, with probes turned on. The engine starts on first use."""
        parsed = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm")).parse_args(
            ["--model", model, *flags]
        )
        self.arguments = AsyncEngineArgs.from_cli_args(parsed)
        self.arguments.disable_log_stats = True
        self.model_config = self.arguments.create_model_config()
        self.config, self.renderer = self.model_config.hf_config, load_template(self.model_config, chat_template)
        self.max_length = self.model_config.max_model_len - 1  # The engine wants room for one output token.
        self.lora = None
        if lora:
            folder = local_folder(lora, ["adapter_*"])
            self.lora, self.lora_fingerprint = LoRARequest("adapter", 1, str(folder)), adapter_fingerprint(lora)
            rank = read_json(folder / "adapter_config.json", dict[str, Any])["r"]
            self.arguments.enable_lora = True
            self.arguments.max_lora_rank = max(self.arguments.max_lora_rank, 1 << (rank - 1).bit_length())
        self.loop = asyncio.new_event_loop()
        self.engine: Any = None
        self.taps: list[int] = []
        self.weights = b""

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return checkpoint_fingerprint(
            self.model_config.model, self.config, self.renderer, self.model_config.revision, self.arguments.download_dir
        )

    def activations(self, excerpts: Sequence[Excerpt], taps: list[int]) -> Iterator[tuple[int, Tensor]]:
        positions = self._start(taps)
        prompts = [Prompt(token_ids, token_regions(start, len(token_ids))) for token_ids, start in excerpts]
        for index, flat in self._run(prompts, "capture"):
            yield index, torch.tensor(flat.reshape(len(flat), len(self.taps), -1)[:, positions])

    def scores(
        self, prompts: Sequence[Prompt], taps: list[int], weights: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        positions = self._start(taps)
        padded = np.zeros((len(self.taps), *weights.shape[1:]), np.float32)
        padded[positions] = weights
        if (serialized := safetensors.numpy.save({"weights": padded})) != self.weights:
            self.weights = serialized
            self.loop.run_until_complete(self.engine.collective_rpc("set_probe_weights", args=(serialized,)))
            self.loop.run_until_complete(self.engine.reset_prefix_cache())
        return self._run(prompts, "pool")

    def close(self) -> None:
        if self.engine is not None:
            self.engine.shutdown()
            self.loop.run_until_complete(asyncio.sleep(0))  # Lets its tasks see that they were cancelled.
            self.engine, self.weights = None, b""

    def _start(self, taps: list[int]) -> list[int]:
        """Returns where these taps are among the engine's. Taps are compiled in, so others need a new engine."""
        if not set(taps) <= set(self.taps):
            self.close()
            self.taps = self.arguments.additional_config[SETTINGS_KEY]["taps"] = sorted(taps)
            stdout = os.dup(1)
            os.dup2(2, 1)  # The engine's processes inherit this. Our stdout is for results.
            try:
                self.engine = AsyncLLM.from_engine_args(self.arguments)
            finally:
                os.dup2(stdout, 1)
                os.close(stdout)
            RoutingOutputProcessor.install(self.engine, FrontEnd(self.engine.vllm_config, self.renderer))
        return [self.taps.index(tap) for tap in taps]

    def _run(self, prompts: Sequence[Prompt], task: str) -> Iterator[tuple[int, np.ndarray]]:
        async def read(index: int, prompt: Prompt) -> tuple[int, np.ndarray]:
            trial = Trial(
                Exchange(None, task, [prompt.regions], is_traffic=False), list(prompt.token_ids), lora=self.lora
            )
            pooled = (await run_trial(self.engine, trial)).pooled
            assert pooled is not None
            return index, pooled.reshape(len(prompt.regions), -1)

        config = self.engine.vllm_config
        in_flight = 2 * config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size
        pending: set[asyncio.Task] = set()
        with self.progress(len(prompts)) as progress:
            for index, prompt in enumerate(prompts):
                pending.add(self.loop.create_task(read(index, prompt)))
                while len(pending) >= in_flight or (pending and index == len(prompts) - 1):
                    done, pending = self.loop.run_until_complete(
                        asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                    )
                    yield from (finished.result() for finished in done)
                    progress.update(len(done))
