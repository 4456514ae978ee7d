"""vLLM's endpoint plugin entry point.

vLLM only logs a plugin that fails to import, and serves on. So this module imports nothing that
could fail, and the service loads inside a hook, where an error stops start-up.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from argparse import Namespace

    from fastapi import FastAPI
    from starlette.datastructures import State
    from vllm.v1.engine.async_llm import AsyncLLM

    from .service import Service


class ProbesPlugin:
    name = "vllm_probes"
    required_tasks = None
    service: "Service | None" = None

    def attach_router(self, app: "FastAPI") -> None:
        if "probes" in (getattr(app.state.args, "additional_config", None) or {}):
            from .service import Service

            self.service = Service(app)

    async def init_state(self, engine_client: "AsyncLLM", state: "State", args: "Namespace") -> None:
        if self.service:
            await self.service.connect(engine_client, state)

    async def start(self, state: "State") -> None:
        if self.service:
            await self.service.start()

    async def stop(self, state: "State") -> None:
        if self.service:
            await self.service.stop()
