"""`vllm-probes check`: validates a policy without a model."""

from argparse import Namespace

from ..routing.deployment import Deployment
from ..routing.policy import Policy
from ..routing.reachability import unreachable_routes
from ..routing.schema import Entry
from ..routing.weights import Weights


def run(args: Namespace) -> None:
    deployment = Deployment.load(args.policy)
    root, taps = deployment.root, Weights(deployment.policies).columns.taps
    print(f"probes: {', '.join(root.probes)}; layers read: {', '.join(map(str, taps))}")
    _show(root, "")
    if tenants := root.file.tenants:
        print("tenants are chosen by", f"the header {tenants.header}" if tenants.header else "the model's name")
        print(f"anyone else: {root.path.name}, version {root.digest}")
    for name, policy in deployment.tenants.items():
        print(f"tenant {name}: {policy.path.name}, version {policy.digest}")
        _show(policy, "  ")
    print(f"digest: {deployment.digest}")


def _show(policy: Policy, indent: str) -> None:
    file = policy.file

    def show(kind: str, entry: Entry, effect: object) -> None:
        print(f"{indent}{kind} {entry.name}{'' if file.enforces(entry) else ' (shadow)'}: if {entry.when}, {effect}")

    for route in file.routes:
        show("route", route, f"{route.action}{', sticky' if route.sticky else ''}")
    for steer in file.steer:
        show("steer", steer, f"{steer.transform} at strength {steer.strength:g}")
    for monitor in file.monitors:
        show("monitor", monitor, f"stop with {monitor.stop!r}" if monitor.stop else "report")
    for name in unreachable_routes(file):
        print(
            f"{indent}warning: route {name} can never match: "
            "its condition is never true, or earlier routes take all its prompts"
        )
    settings = [f"mode: {file.mode}", f"expose: {file.expose}"]
    settings += [f"expose_metrics: {file.expose_metrics}"] if file.expose_metrics else []
    settings += ["media are refused"] if file.media == "refuse" else []
    print(indent + "; ".join(settings))
