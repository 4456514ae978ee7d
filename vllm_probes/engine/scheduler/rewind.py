"""Changes a running request at the end of its prompt, and keeps its KV."""

import hashlib

from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.request import Request, RequestStatus


def finish_at_prompt(request: Request, status: RequestStatus) -> None:
    """Under async scheduling a step past the prompt is in flight, and must not count as computed."""
    request.status = status
    request.num_computed_tokens = min(request.num_computed_tokens, request.num_prompt_tokens)


def rewind(request: Request) -> bool:
    """Drops any step in flight. Returns whether the runner must be sent the request again, with its new tokens."""
    request.spec_token_ids = []
    request.num_output_placeholders = request.num_output_placeholder_steps = 0
    request.drop_stale_output, request.num_stale_output_tokens = True, request.num_in_flight_tokens
    # It stays among the running requests, where vLLM can preempt it. Waiting ones keep their
    # blocks, and two of those would deadlock a full cache. A preempted one is sent whole anyway.
    if request.status == RequestStatus.RUNNING:
        request.num_computed_tokens, request.is_prefill_chunk = request.num_prompt_tokens, True
    return request.status == RequestStatus.RUNNING


def keep_private(request: Request, tokens_per_hash: int) -> None:
    """Steered KV differs from what its tokens would give, so its blocks get hashes that only this request has."""
    if (hasher := request._block_hasher) is None:
        return

    def hash_blocks(request: Request) -> list[BlockHash]:
        shared = request.num_prompt_tokens // tokens_per_hash - len(request.block_hashes)
        return [
            value
            if index < shared
            else BlockHash(hashlib.shake_256(value + request.request_id.encode()).digest(len(value)))
            for index, value in enumerate(hasher(request))
        ]

    request._block_hasher = hash_blocks
