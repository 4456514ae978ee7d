"""Runs the canaries at start-up, and again before serving resumes on weights that may have changed."""

import asyncio
import logging
import mmap
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import override

from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from ..engine.frontend.canaries import all_trials
from ..engine.frontend.front_end import FrontEnd
from ..engine.seams import extend
from ..engine.settings import WEIGHT_CHANGES, local_ranks

logger = logging.getLogger("vllm.probes")
_STAMP_BYTES = 8


class WeightsStamp:
    """Changes whenever the weights may have. Only one API server gets that call, so all of them share this memory."""

    def __init__(self) -> None:
        if folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):  # vLLM sets it if there are several.
            with Path(folder, "vllm-probes-weights").open("a+b") as file:
                file.truncate(_STAMP_BYTES)
                self.memory = mmap.mmap(file.fileno(), _STAMP_BYTES)
        else:
            self.memory = mmap.mmap(-1, _STAMP_BYTES)

    def read(self) -> bytes:
        return self.memory[:]

    def renew(self) -> None:
        self.memory[:] = secrets.token_bytes(_STAMP_BYTES)  # Unlike counting, this needs no lock.


class Canaries:
    def __init__(self, engine: AsyncLLM, front_end: FrontEnd, loras: Mapping[str, LoRARequest]) -> None:
        self.engine, self.front_end, self.loras = engine, front_end, loras
        self.weights, self.checked = WeightsStamp(), b""
        self.running: asyncio.Task[None] | None = None
        extend(engine, WatchedEngine).canaries = self

    @property
    def are_due(self) -> bool:
        return self.checked != self.weights.read()

    async def run(self) -> None:
        """All who wait share one run. Like any request, it waits for a sleeping engine to wake."""
        if self.running is None or self.running.done():
            self.running = asyncio.create_task(self._run())
        await asyncio.shield(self.running)

    async def _run(self) -> None:
        while self.are_due:
            stamp, fault = self.weights.read(), None
            try:
                for rank in range(local_ranks(self.front_end.config)):
                    for trial in all_trials(self.front_end, list(self.loras.values())):
                        await trial.run_async(self.engine, rank)
            except Exception as error:  # A trial that the engine could not run has failed too.
                fault = str(error) or repr(error)
            self.front_end.fault, self.checked = fault, stamp
        if self.front_end.fault:
            logger.error("vllm-probes: %s", self.front_end.fault)
        else:
            logger.info("vllm-probes: canaries passed; serving policy %s", self.front_end.served.deployment.digest)


class WatchedEngine(AsyncLLM):
    canaries: Canaries

    @override
    async def sleep(self, level: int = 1, *args: object, **kwargs: object) -> None:
        await super().sleep(level, *args, **kwargs)  # type: ignore[arg-type]
        self.canaries.weights.renew()

    @override
    async def wake_up(self, tags: list[str] | None = None) -> bool:
        is_awake = await super().wake_up(tags)
        self.canaries.weights.renew()
        if is_awake and not await self.is_paused():
            await self.canaries.run()
        return is_awake

    @override
    async def collective_rpc(self, method: str, *args: object, **kwargs: object) -> list[object]:
        results = await super().collective_rpc(method, *args, **kwargs)  # type: ignore[arg-type]
        if method in WEIGHT_CHANGES:
            self.canaries.weights.renew()
        return results
