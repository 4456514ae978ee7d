from vllm_probes_kernels.tiles import WIDE_SHARED_BYTES


def test_every_variant_compiles_fits_and_uses_tensor_cores(run_without_interpreter):
    variants = run_without_interpreter("-m", "vllm_probes_kernels.offline")
    assert len(variants) == 34
    assert [variant["arch"] for variant in variants if variant.get("tile") == "wide"] == [90, 90]
    for variant in variants:
        assert variant["shared_bytes"] <= (WIDE_SHARED_BYTES if variant.get("tile") == "wide" else 99 * 1024), variant
        assert variant["spilled_bytes"] == 0, variant
        if variant["kernel"] == "project":
            assert variant["matmul"] == {80: "mma.sync", 90: "wgmma"}[variant["arch"]], variant
            assert variant["vector_loads"], variant
