"""vLLM's offline `LLM`, with a policy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, override

from .. import portable

ON_CPU = portable.select_if_needed()  # Before vLLM looks for a platform.

from vllm import LLM  # noqa: E402

from ..routing.deployment import Deployment  # noqa: E402
from .frontend.canaries import all_trials  # noqa: E402
from .frontend.front_end import FrontEnd  # noqa: E402
from .settings import WEIGHT_CHANGES, engine_arguments  # noqa: E402


class RoutedLLM(LLM):
    """Each output has `.probes`, the `Decision` for its prompt, with scores whatever `expose` says."""

    def __init__(self, model: str, policy: str | Path, **vllm_args: object) -> None:
        deployment = Deployment.load(policy)
        self.policy = deployment.root
        if ON_CPU:
            vllm_args = portable.default_arguments(set(vllm_args)) | vllm_args
        arguments = engine_arguments({"policy": str(self.policy.path), "embedded": True}, vllm_args)
        super().__init__(model, **arguments)  # type: ignore[arg-type]
        try:
            self.front_end = FrontEnd(self.llm_engine)
            self.front_end.serve(deployment, self.collective_rpc("probes_weights_digest"))
            self._run_canaries()
        except BaseException:
            self.llm_engine.engine_core.shutdown()
            raise

    @contextmanager
    def tenant(self, name: str) -> Iterator[None]:
        """Within it, prompts get that tenant's policy."""
        self.front_end.served.deployment.policy(name)
        before, self.front_end.default_tenant = self.front_end.default_tenant, name
        try:
            yield
        finally:
            self.front_end.default_tenant = before

    @override
    def beam_search(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError("vllm-probes cannot route beam search, which sends each step as a new prompt")

    @override
    def wake_up(self, tags: list[str] | None = None) -> bool:
        is_awake = super().wake_up(tags)
        self._check_weights()
        return is_awake

    @override
    def collective_rpc[Result](
        self,
        method: str | Callable[..., Result],
        timeout: float | None = None,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> list[Result]:
        results = super().collective_rpc(method, timeout, args, kwargs)
        if method in WEIGHT_CHANGES:
            self._check_weights()
        return results

    def _check_weights(self) -> None:
        """A failure refuses prompts from now on, and not this call: after a deep sleep, the weights come next."""
        self.front_end.fault = "the engine is asleep, or its weights have not been checked since they changed"
        if not self.llm_engine.is_sleeping() and not self.llm_engine.has_unfinished_requests():
            try:
                self._run_canaries()
            except ValueError as error:
                self.front_end.fault = str(error)

    def _run_canaries(self) -> None:
        for trial in all_trials(self.front_end):
            trial.run(self.llm_engine)
        self.front_end.fault = None
