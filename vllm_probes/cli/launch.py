"""Runs a server on loopback for the length of a `with` block."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

import requests
import yaml

from ..core.files import write_files
from ..routing.policy import BASE, Policy

COMMAND = [sys.executable, "-P", "-m", "vllm_probes"]
VLLM_COMMAND = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main"]
Json = dict[str, object]
_FIRST_ERROR = re.compile(r"(?:^|[\])] )[\w.]*[Ee]rror: (.*)", re.MULTILINE)


class Server:
    def __init__(self, command: list[str], env: dict[str, str] | None = None) -> None:
        """`command` takes --host and --port. Its output goes to the file `log`."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.session = f"http://127.0.0.1:{port}", requests.Session()
        self.session.trust_env = False  # No proxy for loopback.
        with tempfile.NamedTemporaryFile(prefix="vllm-probes-", suffix=".log", delete=False) as log:
            self.log = Path(log.name)
            arguments = [*command, "--host", "127.0.0.1", "--port", str(port)]
            environment = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"} | (env or {})
            self.process = subprocess.Popen(
                arguments, stdout=log, stderr=log, stdin=subprocess.DEVNULL, env=environment, start_new_session=True
            )

    @classmethod
    def routed(cls, model: str, policy: Path, flags: list[str], env: dict[str, str] | None = None) -> Self:
        return cls([*COMMAND, "serve", model, "--policy", str(policy), *flags], env)

    def __enter__(self) -> Self:
        try:
            while not self._is_healthy():
                if self.process.poll() is not None:
                    cause = _FIRST_ERROR.search(self.log.read_text(errors="replace"))
                    raise ValueError(
                        f"the server did not start: {cause[1] if cause else 'cause unknown'} (see {self.log})"
                    )
                time.sleep(0.25)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self.stop()
        if failure is None:
            self.log.unlink()

    def stop(self) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # Its own session: any worker that it left behind.
        self.process.wait()

    def post(self, path: str, **body: object) -> Json:
        response = self.session.post(self.url + path, json=body)
        if not response.ok:
            raise ValueError(f"{path} answered {response.status_code}: {response.text}")
        return response.json()

    def wait_for_policy(self, digest: str, timeout: float = 30) -> None:
        deadline = time.monotonic() + timeout
        while f'vllm_probes_policy_info{{digest="{digest}"}} 1' not in self.session.get(self.url + "/metrics").text:
            if time.monotonic() > deadline:
                raise ValueError(f"the server did not pick up policy {digest} (its log is {self.log})")
            time.sleep(0.1)

    def _is_healthy(self) -> bool:
        with contextlib.suppress(requests.RequestException):
            return self.session.get(self.url + "/health", timeout=1).ok
        return False


def write_variant(policy: Policy, path: Path, **changes: object) -> str:
    """Writes a copy of the policy without its tenants and with some keys replaced, and returns its digest."""
    content = policy.file.model_dump(exclude_none=True, exclude={"tenants"})
    content["probes"] = str(policy.folders[BASE])
    content["adapters"] |= {name: str(folder) for name, folder in policy.folders.items() if name != BASE}
    for entry, file in zip(content["steer"], policy.vector_files, strict=True):
        entry["vectors"] = str(file)
    write_files({path: yaml.safe_dump(content | changes).encode()})
    return Policy.load(path).digest
