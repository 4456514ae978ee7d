"""The commands that start servers, and the package as users install it."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.cli.test_offline import write
from tests.fitting.test_recipe import rows
from tests.support.engines import SMALL_FLAGS
from tests.support.tiny import STEER
from vllm_probes.cli.launch import COMMAND, Server

pytestmark = pytest.mark.matrix
ROOT = Path(__file__).parents[2]


def output_of(*command, **options):
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def test_doctor(tiny):
    printed = output_of(
        *COMMAND,
        "doctor",
        tiny.path,
        "--policy",
        tiny.policy(steer=STEER),
        *SMALL_FLAGS,
        "--max-model-len",
        "1024",
        "--compilation-config",
        '{"mode": 3}',
    )
    assert len(re.findall(r"  ok\b", printed)) == 7 and "graphs against eager" in printed


def test_bench(tiny):
    load = "--bench-args=--num-prompts 4 --random-input-len 16 --random-output-len 4"
    printed = output_of(*COMMAND, "bench", tiny.path, "--policy", tiny.policy(), "--rounds", "1", load, *SMALL_FLAGS)
    assert len(re.findall(r"\d\.\d{3} \(", printed)) == 3


def test_routed_llm_after_vllm_was_imported_first(tiny, tmp_path):
    script = f"""
from vllm import SamplingParams
from vllm_probes import RoutedLLM

if __name__ == "__main__":
    llm = RoutedLLM({tiny.path!r}, policy={str(tiny.policy())!r})
    print("ROUTE", llm.chat([{{"role": "user", "content": "$canned"}}], SamplingParams())[0].probes.route)
"""
    (tmp_path / "program.py").write_text(script)
    bare = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("VLLM_", "TRITON_", "CUDA_")) or "USAGE" in name
    }
    assert "ROUTE canned" in output_of(sys.executable, tmp_path / "program.py", env=bare)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_fits_and_serves_outside_the_checkout(tiny, tmp_path, source, monkeypatch):
    uv, python = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "env" / "bin" / "python"
    output_of(*uv, "venv", "--python", sys.executable, tmp_path / "env")
    if source == "wheel":
        output_of(*uv, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    output_of(*uv, "pip", "install", "--python", python, "--no-deps", package)
    # Borrows the dependencies. A folder added this way does not bring the checkout's editable install.
    (next((tmp_path / "env").glob("lib/*/site-packages")) / "dependencies.pth").write_text(
        sysconfig.get_path("purelib")
    )
    monkeypatch.chdir(tmp_path)
    assert str(tmp_path) in output_of(python, "-c", "import vllm_probes_kernels as k; print(k.__file__)")

    command, data = python.with_name("vllm-probes"), write(tmp_path / "fit.jsonl", rows(60))
    output_of(command, "fit", "--model", tiny.path, "--data", data, "--out", "probes")
    assert (
        json.loads(
            output_of(
                command,
                "eval",
                "--model",
                tiny.path,
                "--data",
                data,
                "--policy",
                "probes/policy.yaml",
                "--json",
                "--report",
                "r.html",
            )
        )["rows"]
        == 60
    )
    with Server(
        [str(command), "serve", tiny.path, "--policy", "probes/policy.yaml", *SMALL_FLAGS],
        {"VLLM_PROBES_KERNELS": "triton"},
    ) as server:
        assert (
            server.post("/v1/probes", messages=[{"role": "user", "content": "a $canned $canned b"}])["route"] == "hit"
        )
