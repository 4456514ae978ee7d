import pytest

SHARED_KIB = {80: 163, 90: 227}  # A100 and H100. A narrow tile must also fit the smallest parts.


@pytest.mark.matrix
def test_every_variant_compiles_fits_and_uses_tensor_cores(run_without_interpreter):
    variants = run_without_interpreter("-m", "vllm_probes_kernels.offline")
    assert len(variants) == 46
    wide = [variant for variant in variants if variant.get("tile") == "wide"]
    shapes = {(variant["arch"], variant["probes"]): variant["tile_probes"] for variant in wide}
    assert shapes == {(80, 257): 128, (80, 1024): 128, (90, 257): 128, (90, 1024): 256}
    for variant in variants:
        assert variant["shared_bytes"] <= 1024 * (SHARED_KIB[variant["arch"]] if variant in wide else 99), variant
        # An odd number of columns cannot be stored as vectors, which costs the A100's wide tile two registers.
        may_spill = variant in wide and (variant["arch"], variant["probes"]) == (80, 257)
        assert variant["spilled_bytes"] <= 8 * may_spill, variant
        if variant["kernel"] == "project":
            assert variant["matmul"] == {80: "mma.sync", 90: "wgmma"}[variant["arch"]], variant
            assert variant["vector_loads"], variant
