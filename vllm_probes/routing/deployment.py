"""All that one server serves: the policy that it was given, and its tenants' policies."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..core.files import digest
from .policy import BASE, Policy
from .policy_file import read_policy_file
from .schema import PolicyFile, suggestion
from .sources import Sources

INHERITED = ("expose", "expose_metrics")  # From the root, unless a tenant's file sets them.


@dataclass(eq=False)
class Deployment:
    root: Policy  # For anyone who is no tenant.
    tenants: dict[str, Policy]  # After a live edit, it lacks any new tenant whose file could not be loaded.

    @classmethod
    def load(cls, path: str | Path) -> "Deployment":
        path, sources = Path(path).absolute(), Sources()  # Not resolved: a mounted file is a link that gets swapped.
        root = Policy.of(path, read_policy_file(path), sources)
        paths = tenant_paths(root)
        by_path = {own: Policy.of(own, read_tenant_file(own, root), sources) for own in dict.fromkeys(paths.values())}
        return cls.of(root, {name: by_path[own] for name, own in paths.items()})

    @classmethod
    def of(cls, root: Policy, tenants: dict[str, Policy]) -> "Deployment":
        inheriting = {policy: under(root.file, policy) for policy in dict.fromkeys(tenants.values())}
        return cls(root, {name: inheriting[policy] for name, policy in tenants.items()})

    @property
    def policies(self) -> list[Policy]:
        return list(dict.fromkeys([self.root, *self.tenants.values()]))

    def policy(self, tenant: str | None) -> Policy:
        if tenant is not None and tenant not in self.tenants:
            raise ValueError(f"{self.root.path} has no tenant '{tenant}'{suggestion(tenant, list(self.tenants))}")
        return self.root if tenant is None else self.tenants[tenant]

    @cached_property
    def digest(self) -> str:
        if self.root.file.tenants is None:
            return self.root.digest
        tenants = sorted((name, policy.digest) for name, policy in self.tenants.items())
        return digest(self.root.digest, json.dumps([self.root.file.tenants.header, tenants]))

    def require_digest(self, expected: str | None) -> None:
        """A pin allows its own version with `mode: shadow` too, so that enforcement can always be stopped."""
        if expected in (None, self.digest):
            return
        if Deployment.of(self.root.in_mode("enforce"), self.tenants).digest != expected:
            raise ValueError(f"{self.root.path} has the digest {self.digest}, but --expect-policy pins {expected}")


def tenant_paths(root: Policy) -> dict[str, Path]:
    places = root.file.tenants.policies if root.file.tenants else {}
    return {name: root.path.parent / place for name, place in places.items()}


def read_tenant_file(path: Path, root: Policy) -> PolicyFile:
    try:
        file = read_policy_file(path, default_probes=str(root.folders[BASE]))
    except OSError as error:
        raise ValueError(f"{root.path}: tenants: {error}") from None
    if file.tenants is not None:
        raise ValueError(f"{path}: a tenant cannot have tenants")
    return file


def under(root: PolicyFile, tenant: Policy) -> Policy:
    """The tenant's policy with what it inherits, or the same object if it has that already.

    The root's `mode: shadow` overrides every tenant, so that one edit stops all enforcement.
    """
    own = tenant.own_file
    values = {key: getattr(own if key in own.model_fields_set else root, key) for key in INHERITED}
    values["mode"] = "shadow" if root.mode == "shadow" else own.mode
    if all(getattr(tenant.file, key) == value for key, value in values.items()):
        return tenant
    return replace(tenant, file=own.edited(**{key: value for key, value in values.items() if value}), written=own)
