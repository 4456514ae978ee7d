"""`vllm-probes check`: validates a policy without a model."""

from argparse import Namespace

from ..routing.policy import Policy
from ..routing.reachability import unreachable_routes
from ..routing.schema import Entry


def run(args: Namespace) -> None:
    policy = Policy.load(args.policy)
    file, unreachable = policy.file, unreachable_routes(policy.file)

    def show(kind: str, entry: Entry, effect: object) -> None:
        print(f"{kind} {entry.name}{'' if file.enforces(entry) else ' (shadow)'}: if {entry.when}, {effect}")

    print(f"probes: {', '.join(policy.probes)}; layers read: {', '.join(map(str, policy.columns.taps))}")
    for route in file.routes:
        show("route", route, route.action)
    for steer in file.steer:
        show("steer", steer, f"{steer.transform} at strength {steer.strength:g}")
    for monitor in file.monitors:
        show("monitor", monitor, f"stop with {monitor.stop!r}" if monitor.stop else "report")
    for name in unreachable:
        print(
            f"warning: route {name} can never match: "
            "its condition is never true, or earlier routes take all its prompts"
        )
    print(f"mode: {file.mode}; expose: {file.expose}")
    print(f"digest: {policy.digest}")
