"""`vllm-probes serve`: checks the policy, sets stock vLLM flags and becomes `vllm serve`."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace

from .. import portable
from ..engine.settings import allowed_plugins, engine_arguments
from ..routing.deployment import Deployment
from ..routing.weights import Weights
from .launch import VLLM_COMMAND

_SHORT_FLAGS = {"-O": "optimization_level", "-cc": "compilation_config"}


def run(args: Namespace) -> None:
    command = vllm_command(args)
    os.environ["VLLM_PLUGINS"] = allowed_plugins()
    os.execv(command[0], command)


def vllm_command(args: Namespace) -> list[str]:
    deployment = Deployment.load(args.policy)
    deployment.require_digest(args.expect_policy)
    Weights(deployment.policies)  # Refuses too many.
    if "--grpc" in args.vllm_flags or os.environ.get("VLLM_USE_RUST_FRONTEND") == "1":
        raise ValueError("vllm-probes does not support gRPC or the Rust front end, which skip endpoint plugins")
    if args.audit_prompts and not args.audit_log:
        raise ValueError("--audit-prompts needs --audit-log")
    settings = {
        name: value for name in ("expect_policy", "audit_log", "audit_prompts") if (value := getattr(args, name))
    }
    flags = with_probes({"policy": str(deployment.root.path), **settings}, args.vllm_flags)
    return [*VLLM_COMMAND, "serve", args.model, *flags]


def with_probes(settings: dict[str, object], flags: list[str]) -> list[str]:
    """The user's vLLM flags, with ours merged in."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("worker-cls", "scheduler-cls", "additional-config"):
        parser.add_argument(f"--{name}", f"--{name.replace('-', '_')}", type=json.loads if "config" in name else str)
    given, others = parser.parse_known_args(flags)
    arguments = engine_arguments(settings, vars(given))
    if any(flag.replace("_", "-").startswith("--additional-config.") for flag in others):
        raise ValueError("give --additional-config as one JSON object: vLLM lets dotted keys replace ours")
    return with_platform_defaults(others) + _as_flags(arguments)


def with_platform_defaults(flags: list[str]) -> list[str]:
    if not portable.select_if_needed():
        return flags
    print("Running vLLM on the CPU, which is meant for trials and tests.", file=sys.stderr)
    return flags + _as_flags(portable.default_arguments(settings_named(flags)))


def settings_named(flags: list[str]) -> set[str]:
    """As vLLM's Python arguments, however a flag is spelled."""
    names = {flag.lstrip("-").split("=")[0].split(".")[0].replace("-", "_").removeprefix("no_") for flag in flags}
    return names | {name for short, name in _SHORT_FLAGS.items() if any(flag.startswith(short) for flag in flags)}


def _as_flags(arguments: dict[str, object]) -> list[str]:
    flags = []
    for name, value in arguments.items():
        flags.append(f"--{name.replace('_', '-')}")
        if value is not True:
            flags.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return flags
