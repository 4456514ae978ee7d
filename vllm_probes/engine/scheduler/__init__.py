"""The part that runs in vLLM's engine core."""

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from ..seams import check_seams
from ..settings import check_installation
from .loads import LoadingScheduler
from .routing import RoutingScheduler


def Scheduler(vllm_config: VllmConfig, hash_block_size: int, **arguments: object) -> RoutingScheduler:
    """The callable behind `--scheduler-cls`."""
    check_installation(vllm_config)
    check_seams("scheduler")
    ours = RoutingScheduler if vllm_config.kv_transfer_config is None else LoadingScheduler
    kind = type(ours.__name__, (ours, AsyncScheduler), {}) if vllm_config.scheduler_config.async_scheduling else ours
    scheduler = kind(vllm_config=vllm_config, hash_block_size=hash_block_size, **arguments)
    scheduler.start(hash_block_size)
    return scheduler
