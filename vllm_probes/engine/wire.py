"""Where our messages ride on vLLM's, which have no fields for a plugin."""

from dataclasses import dataclass

from vllm.v1.outputs import ModelRunnerOutput

from ..request.tasks import StepScores

# Keys of a request's trace_headers. vLLM copies only W3C trace headers there, so clients cannot set these.
TASK, PLAN = "vllm-probes-task", "vllm-probes-plan"
# An attribute of the scheduler's output.
ORDERS = "probe_orders"
# Keys of kv_transfer_params. The front end removes the first before vLLM can echo it. Proxies forward the second.
REPLY, SEALED_VERDICT = "vllm_probes", "probes_verdict"


@dataclass(slots=True)
class ScoredOutput(ModelRunnerOutput):
    scores: StepScores | None = None
