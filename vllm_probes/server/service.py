"""Joins the front end, the middleware, reloading, the audit log and metrics to vLLM's server."""

import asyncio
import atexit

from fastapi import FastAPI
from starlette.datastructures import Headers, State
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware
from vllm.v1.engine.async_llm import AsyncLLM

from ..engine.frontend.front_end import FrontEnd
from ..engine.frontend.harmony import HarmonyRenderer
from ..engine.seams import check_seams
from ..engine.settings import check_installation
from ..routing.deployment import Deployment
from .audit import AuditLog
from .classify import router
from .metrics import Metrics
from .middleware import ProbesMiddleware
from .parsers import shield_operator_text
from .recheck import Canaries
from .reload import Reloader
from .stored import StoredResponses
from .upstream import Upstreams, require_key


class Service:
    audit: AuditLog | None = None

    def __init__(self, app: FastAPI) -> None:
        check_seams("server")
        app.include_router(router)
        app.add_middleware(ProbesMiddleware, service=self)  # Added before vLLM's own, so it runs inside authentication.
        keys = [key for key in app.state.args.api_key or [envs.VLLM_API_KEY] if key]
        self.authentication = AuthenticationMiddleware(app, keys) if keys else None

    def is_authorised(self, headers: Headers) -> bool:
        return self.authentication is None or self.authentication.verify_token(headers)

    async def connect(self, engine: AsyncLLM, state: State) -> None:
        settings = check_installation(engine.vllm_config)
        deployment = Deployment.load(settings.policy or "")
        deployment.require_digest(settings.expect_policy)
        self.front_end = front_end = FrontEnd(engine)
        front_end.requires_call = True
        front_end.serve(deployment, await engine.collective_rpc("probes_weights_digest"))
        for handoff in (each for policy in front_end.served.policies.values() for each in policy.handoffs):
            require_key(handoff)
        shield_operator_text(state, front_end.renderer)
        self.canaries = Canaries(engine, front_end, state.openai_serving_models.lora_requests)

        responses = state.openai_serving_responses
        self.stored = StoredResponses(responses) if responses and responses.enable_store else None

        # As clients send them. vLLM renders Harmony's without its renderer, where we would see them.
        self.needs_messages = settings.audit_prompts or isinstance(front_end.renderer, HarmonyRenderer)
        self.metrics = Metrics(front_end.served)
        front_end.observers.append(self.metrics.observe)
        if settings.audit_log:
            self.audit = AuditLog(
                settings.audit_log, self.metrics.dropped.inc, front_end.renderer if settings.audit_prompts else None
            )
            front_end.observers.append(self.audit.observe)
            atexit.register(self._close_audit)  # vLLM skips `stop` when its engine dies.
        self.reloader = Reloader(front_end, self.metrics, settings.expect_policy)

    async def start(self) -> None:
        await self.canaries.run()
        if self.front_end.fault:
            raise ValueError(self.front_end.fault)
        self.upstreams = Upstreams()
        self.tasks = [asyncio.create_task(work) for work in (self.reloader.watch(), self.metrics.keep_publishing())]

    async def stop(self) -> None:
        for task in self.tasks:
            task.cancel()
        self._close_audit()
        await self.upstreams.session.close()

    def _close_audit(self) -> None:
        self.front_end.outputs.end_all()
        if self.audit:
            self.audit.close()
