"""The stock vLLM settings that turn probes on."""

import os
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from vllm.config import VllmConfig

PLUGIN = "vllm_probes"
WORKER = "vllm_probes.engine.worker.Worker"
SCHEDULER = "vllm_probes.engine.scheduler.Scheduler"
SETTINGS_KEY = "probes"  # In vLLM's additional_config.
WEIGHT_CHANGES = ("reload_weights", "finish_weight_update")  # Methods of the workers.


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    policy: str | None = None
    expect_policy: str | None = None
    audit_log: str | None = None
    audit_prompts: bool | None = None
    embedded: bool = False  # The engine runs inside a program, and needs no server plugin.
    taps: list[int] | None = None  # Instead of a policy, for fitting.


def engine_arguments(settings: Mapping[str, object], given: Mapping[str, object]) -> dict[str, object]:
    """`given`, which holds vLLM engine arguments, with probes turned on."""
    for name, ours in (("worker_cls", WORKER), ("scheduler_cls", SCHEDULER)):
        if given.get(name) not in (None, "auto", ours):
            raise ValueError(f"probes install their own {name}, so {given[name]} cannot be used")
    additional = msgspec.convert(given.get("additional_config") or {}, dict[str, object]) | {SETTINGS_KEY: settings}
    return {**given, "worker_cls": WORKER, "scheduler_cls": SCHEDULER, "additional_config": additional}


def allowed_plugins() -> str:
    """VLLM_PLUGINS with ours. Setting it filters every plugin group, so it must name what loaded anyway."""
    if "VLLM_PLUGINS" in os.environ:
        names = os.environ["VLLM_PLUGINS"].split(",")
    else:
        groups = [
            group for group in entry_points().groups if group.startswith("vllm.") and group != "vllm.endpoint_plugins"
        ]
        names = [plugin.name for group in groups for plugin in entry_points(group=group)]
    return ",".join(sorted({*names, PLUGIN} - {""}))


def read_settings(additional_config: object) -> Settings | None:
    given = additional_config.get(SETTINGS_KEY) if isinstance(additional_config, dict) else None
    if given is None:
        return None
    try:
        if (settings := msgspec.convert(given, Settings)).policy or settings.taps is not None:
            return settings
    except msgspec.ValidationError:
        pass
    raise ValueError(f'--additional-config must look like {{"probes": {{"policy": "policy.yaml"}}}}; got {given!r}')


def check_installation(config: "VllmConfig") -> Settings:
    """Each part checks for the others, so that a half-installed plugin never serves."""
    settings = read_settings(config.additional_config)
    missing = {
        """--additional-config '{"probes": {"policy": "policy.yaml"}}'""": settings is None,
        f"--worker-cls {WORKER}": config.parallel_config.worker_cls != WORKER,
        f"--scheduler-cls {SCHEDULER}": config.scheduler_config.scheduler_cls != SCHEDULER,
        f"VLLM_PLUGINS={PLUGIN}": not (settings and settings.embedded)
        and PLUGIN not in os.environ.get("VLLM_PLUGINS", "").split(","),
    }
    if needed := [flag for flag, absent in missing.items() if absent]:
        raise ValueError(f"vllm-probes is half installed: also set {' and '.join(needed)}")
    assert settings is not None
    return settings


def local_ranks(config: "VllmConfig") -> int:
    """How many data-parallel ranks this front end can address."""
    parallel = config.parallel_config
    return parallel.data_parallel_size_local if parallel.local_engines_only else parallel.data_parallel_size
