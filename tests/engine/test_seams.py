"""A change in vLLM shows at once."""

import ast
from pathlib import Path

import pytest

import vllm_probes
from vllm_probes.engine.seams import SEAMS, check_seams


@pytest.mark.parametrize("process", SEAMS)
def test_this_vllm_has_every_seam(process):
    assert check_seams(process) is None


def test_a_renamed_or_reordered_seam_is_named(monkeypatch):
    from vllm.v1.engine.output_processor import OutputProcessor

    monkeypatch.delattr(OutputProcessor, "_finish_request")
    monkeypatch.setattr(OutputProcessor, "abort_requests", lambda self, internal, request_ids: None)
    with pytest.raises(ValueError, match="lacks OutputProcessor.abort_requests.*OutputProcessor._finish_request"):
        check_seams("frontend")


def test_the_inventory_has_every_private_name_that_the_adapter_takes_from_vllm():
    root = Path(vllm_probes.__file__).parent
    nodes = [
        node
        for package in ("engine", "server")
        for file in (root / package).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
    ]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    overrides = {node.name for node in functions if "override" in map(ast.unparse, node.decorator_list)}
    ours = {node.name for node in functions} - overrides
    ours |= {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self" and isinstance(node.ctx, ast.Store)
    }
    used = overrides | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    listed = {seam.partition("(")[0] for places in SEAMS.values() for seams in places.values() for seam in seams}
    private = {name for name in used - ours if name.startswith("_") and not name.startswith("__")}
    assert private - listed == {"_buckets", "_replace", "_sum"}  # Prometheus's, and a named tuple's.
