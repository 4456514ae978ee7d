"""Which of the KV cache's groups the score table follows."""

from collections.abc import Sequence

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheGroup


def whole_history_group(groups: Sequence[KVCacheGroup], max_model_len: int) -> int:
    """A group that keeps a slot for every token of a request."""
    for index, group in enumerate(groups):
        is_full = group.manager_cls is FullAttentionManager
        if is_full or (group.manager_cls is SlidingWindowManager and group.sliding_window_reach >= max_model_len - 1):
            return index
    raise ValueError(
        "vllm-probes needs one attention layer that keeps the whole prompt, and this model has none. "
        "If all its layers use a sliding window, set --max-model-len to at most that window"
    )
