"""Fixtures import lazily, so that tests/kernels runs where only torch and triton are installed."""

import os
from importlib.util import find_spec

import pytest
import torch

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", TOKENIZERS_PARALLELISM="false")
os.environ["VLLM_LOGGING_LEVEL"] = "INFO"  # Offline commands would lower it for the servers that start after them.
os.environ["VLLM_PROBES_POLL_SECONDS"] = "0.1"  # Tests edit policies hundreds of times.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports Triton.


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["VLLM_PROBES_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_configure(config):
    if find_spec("hypothesis"):
        from hypothesis import settings

        settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
        settings.load_profile("seeded")
    if find_spec("vllm"):
        from vllm_probes import portable

        portable.select_if_needed()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny random Llama on disk, with its tokenizer, probes and policy."""
    from tests.support.tiny import Tiny

    return Tiny(tmp_path_factory.mktemp("llama"))
