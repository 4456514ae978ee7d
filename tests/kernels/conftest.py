"""These tests need torch, triton and pytest only. They use a GPU if there is one."""

import json
import os
import subprocess
import sys

import pytest
import torch


@pytest.fixture
def device():
    torch.manual_seed(0)
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def run_without_interpreter():
    """Runs Python with these arguments, in a process where Triton compiles, and returns its lines of JSON."""

    def run(*arguments):
        environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
        output = subprocess.check_output([sys.executable, *arguments], env=environment, text=True)
        return [json.loads(line) for line in output.splitlines()]

    return run
