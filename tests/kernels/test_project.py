import pytest
import torch
from vllm_probes_kernels.project import PackedWeights, compile_tilings, project
from vllm_probes_kernels.reference import project_torch, token_scores
from vllm_probes_kernels.tiles import Hardware

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
H100 = Hardware(132, 227 * 1024)


def check(hidden, weights, slots, packed):
    table = torch.full((int(slots.max()) + 2, weights.shape[2]), 7.0, device=slots.device)
    expected = table.double()
    project(hidden, packed, slots, table)
    # Beyond 32 probes, a weight has the activations' own precision.
    project_torch(hidden, (weights.to(hidden[0].dtype) if weights.shape[2] > 32 else weights).double(), slots, expected)
    # Relative to the size of the terms, which is what rounding errors scale with.
    scale = token_scores(
        [tap[: len(slots)].square() for tap in map(torch.Tensor.double, hidden)], weights.double() ** 2
    )
    assert ((table - expected).abs() / scale.sqrt().amax(0)).max() < 5e-5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hardware", [None, Hardware(8, 0)])
@pytest.mark.parametrize(
    ("tokens", "taps", "width", "probes"),
    [(1, 1, 1, 1), (65, 4, 576, 3), (130, 2, 131, 17), (9, 6, 64, 32), (9, 6, 64, 33), (3, 1, 70, 1024)],
)
def test_matches_float64(device, dtype, hardware, tokens, taps, width, probes):
    hidden = [torch.randn(tokens, width, device=device).to(dtype) for _ in range(taps)]
    weights = torch.randn(taps, width, probes, device=device)
    packed = PackedWeights(weights, dtype, hardware)
    for _ in range(2):  # The second launch finds the scratch space as the first left it.
        check(hidden, weights, torch.randperm(2 * tokens, device=device)[:tokens], packed)


@pytest.mark.parametrize("dtype", DTYPES)
def test_strided_and_padded_inputs(device, dtype):
    wide = torch.full((40, 3, 200), torch.nan, device=device, dtype=dtype)
    wide[:30, :, :99] = torch.randn(30, 3, 99, device=device).to(dtype)
    hidden = [wide[:, 0, :99], wide[:, 2, :99].contiguous(), wide[:, 1, :99].T.contiguous().T]
    weights = torch.randn(3, 99, 5, device=device)
    slots = torch.arange(30, device=device)
    slots[::4] = -1
    check(hidden, weights, slots, PackedWeights(weights, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_outliers_and_tiny_weights_keep_their_precision(device, dtype):
    hidden = torch.randn(8, 256, device=device)
    hidden[:, 3] = 3e4
    weights = torch.randn(1, 256, 4, device=device) * torch.tensor([1e-9, 1e-5, 1, 1e6], device=device)
    check([hidden.to(dtype)], weights, torch.arange(8, device=device), PackedWeights(weights, dtype))


def test_nan_stays_in_its_row_and_launch(device):
    packed = PackedWeights(torch.ones(1, 512, 2, device=device), torch.float32, Hardware(4, 0))
    hidden, table = torch.ones(3, 512, device=device), torch.zeros(3, 2, device=device)
    hidden[1, 9] = torch.nan
    project([hidden], packed, torch.arange(3, device=device), table)
    assert table.isnan().all(1).tolist() == [False, True, False]
    project([hidden.fill_(1)], packed, torch.arange(3, device=device), table)
    assert (table == 512).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("probes", "sms", "splits"), [(130, 2, 1), (130, 6, 3), (257, 18, 3)])
def test_narrow_and_wide_tiles_take_turns_on_the_same_weights(device, dtype, probes, sms, splits):
    if device == "cuda" and Hardware.of(torch.device(device, 0)).shared_bytes < H100.shared_bytes:
        pytest.skip("this GPU has no room for the wide tile")
    weights = torch.randn(2, 131, probes, device=device)
    packed = PackedWeights(weights, dtype, H100._replace(sms=sms))
    narrow, wide = packed.tilings
    assert packed.tiling_for(150) is wide and wide.grid(150)[1] == splits
    assert packed.tiling_for(3) is (narrow if splits > 1 else wide)
    for tokens in (150, 3, 150):
        hidden = [torch.randn(tokens, 131, device=device).to(dtype) for _ in range(2)]
        check(hidden, weights, torch.randperm(2 * tokens, device=device)[:tokens], packed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounded_weights_of_any_size_err_no_more_than_rounded_activations(device, dtype):
    hidden, table = torch.randn(64, 512, device=device), torch.zeros(64, 40, device=device)
    weights = torch.randn(1, 512, 40, device=device) * torch.logspace(-9, 6, 40, device=device)
    project([hidden.to(dtype)], PackedWeights(weights, dtype), torch.arange(64, device=device), table)
    exact, coarse = (token_scores([each], weights.double()) for each in (hidden, hidden.to(dtype)))
    assert ((table - coarse).norm(dim=0) / (coarse - exact).norm(dim=0)).max() < 1.6


def test_compiling_ahead_writes_no_score(device):
    table = torch.full((4, 65), 7.0, device=device)
    compile_tilings(PackedWeights(torch.ones(2, 64, 65, device=device), torch.bfloat16), table)
    assert (table == 7).all()


@pytest.mark.parametrize("probes", [16, 256])
@pytest.mark.parametrize("tokens", [1, 8, 256, 4096, 8192])
def test_every_batch_fills_an_h100(tokens, probes):
    tiling = PackedWeights(torch.ones(4, 4096, probes), torch.bfloat16, H100).tiling_for(tokens)
    tiles, splits, _ = tiling.grid(tokens)
    assert 128 <= tiles * splits <= tiling.target_programs
    assert tiling.tile_tokens == (128 if probes == 256 and tokens >= 4096 else 64)
