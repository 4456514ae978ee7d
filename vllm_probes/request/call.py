"""One HTTP request or library call, which may hold several prompts."""

from collections.abc import Collection, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

import msgspec

from ..core.messages import Message
from ..routing.decider import Verdict
from .served import ServedPolicy

if TYPE_CHECKING:
    from .request import RoutedRequest


class Call(msgspec.Struct, eq=False):
    """What the caller knows of its prompts that vLLM does not pass on."""

    policy: ServedPolicy  # Fixed here, so that all its prompts see one version.
    tenant: str | None = None
    user: str | None = None
    trace_id: str | None = None
    only_decides: bool = False
    demands_format: bool | None = None  # A schema or a tool call. None leaves it to the sampling parameters.
    obstacle: str | None = None  # Why its prompts cannot be routed.
    is_unavailable: bool = False  # That is the server's fault, and refuses them whatever the policy.
    cache_owner: str | None = None  # With tenants, whose part of the prefix cache it uses. The root's is empty.
    is_exempt: bool = False  # Its prompt is vLLM's own, and is not scored.
    is_traffic: bool = True  # False for our own checks, which stay out of the audit log and the metrics.
    template_options: Collection[str] = ()  # The names of those that the client set.
    messages: Sequence[Message] | None = None  # As the client sent them, for a renderer that does not say.
    hands_off: bool = False  # The caller takes a handed-off prompt to the other server, and says how that ended.
    staying: dict[int, Verdict] = {}  # By prompt: a hand-off that failed, to answer here.
    prompts: int = 0  # How many have been rendered.
    requests: "list[RoutedRequest]" = []
    has_ended_choice: bool = False
    rejection: str | None = None  # Set when a prompt was turned away.

    @property
    def must_be_routed(self) -> bool:
        """Otherwise a prompt that cannot be scored is answered all the same."""
        return self.only_decides or self.is_unavailable or self.policy.file.changes_answers

    def reserve(self, count: int) -> int:
        """The index of the first of these further prompts."""
        self.prompts += count
        return self.prompts - count


# vLLM's handlers run in the task of the HTTP request, or in tasks that inherit its context.
CALL: ContextVar[Call | None] = ContextVar("vllm_probes_call", default=None)
