import random

import pytest
import torch
from vllm_probes_kernels.pool import pool
from vllm_probes_kernels.project import PackedWeights, project
from vllm_probes_kernels.reference import pool_torch


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def regions_of(regions, device):
    """Five fields stand for a region without a header."""
    return int32([[*region, 20, 0, 0] if len(region) == 5 else region for region in regions], device)


def test_last_mean_and_window(device):
    table = torch.tensor([[5.0], [-9.0], [1.0], [3.0]], device=device)  # In prompt order: 1, 3, 5, -9
    regions = regions_of([[0, 3, 4, 1, -1], [0, 0, 4, 4, -1], [0, 0, 4, 2, -1], [0, 0, 2, 16, -1]], device)
    assert pool(table, int32([[1, 0]], device), 2, regions).flatten().tolist() == [-9, 0, 4, 2]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_headers_mean_is_added_to_the_best_window(device):
    table = torch.tensor([[1.0], [3], [5], [-9], [10], [20], [torch.nan]], device=device)
    regions = int32([[0, 0, 4, 2, -1, 0, 4, 6], [0, 0, 2, 2, -1, 0, 4, 5], [0, 0, 4, 2, -1, 0, 4, 7]], device)
    adjacent, apart, broken = pool(table, int32([[0]], device), 8, regions).flatten().tolist()
    assert (adjacent, apart) == (4 + 15, 2 + 10) and broken != broken


@pytest.mark.parametrize("function", [pool, pool_torch])
def test_only_the_first_regions_are_read_and_written(device, function):
    table, pooled = torch.tensor([[1.0], [3.0]], device=device), torch.full((3, 1), 7.0, device=device)
    regions = regions_of([[0, 0, 2, 2, -1], [0, 1, 2, 1, -1], [0, 0, 1, 1, -1]], device)
    function(table, int32([[0]], device), 2, regions, 2, pooled)
    assert pooled.flatten().tolist() == [2, 3, 7]


@pytest.mark.parametrize(("probes", "block_size"), [(1, 16), (3, 48), (20, 16), (1024, 128)])
def test_matches_float64(device, probes, block_size):
    rng, blocks = random.Random(probes), 1536 // block_size
    table = torch.randn(3 * 1536, probes, device=device) + 3
    block_table = torch.randperm(3 * blocks, device=device).int().view(3, blocks)
    regions = [[1, 5, 1030, 16, -1, 0, 1030, 1036], [2, 7, 600, 593, probes - 1]]
    for _ in range(0 if probes > 100 else 25):
        start = rng.randrange(1500)
        window, focus = rng.choice([1, 7, 16, 600, 1536]), rng.choice([-1, -1, rng.randrange(probes)])
        header = rng.randrange(1200)
        header = [header, header + rng.choice([0, 1, 6, 300])]
        regions.append(
            [rng.randrange(3), start, rng.randint(start + 1, 1536), window, focus, rng.choice([1, 20]), *header]
        )
    arguments = block_table, block_size, regions_of(regions, device)
    torch.testing.assert_close(
        pool(table, *arguments).double(), pool_torch(table.double(), *arguments), atol=5e-5, rtol=1e-6
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_focus_weighs_tokens_and_reports_their_mass(device):
    table = torch.tensor([[100.0, -200]], device=device).repeat(4096, 1)
    table[:4] = torch.tensor([[8.0, 40], [2, 0], [5, -200], [1, -200]])
    table[-1, 1] = torch.nan
    regions = regions_of([[0, 0, 4000, 4000, 1], [0, 0, 2, 2, 1], [0, 2, 4, 2, 1], [0, 4090, 4096, 6, 1]], device)
    long, short, unfocused, broken = pool(table, int32([[0]], device), 4096, regions).tolist()
    assert long == pytest.approx([6.03, 1.5], abs=0.01) and short == pytest.approx([5, 1.5], abs=0.01)
    assert unfocused == pytest.approx([3, 0])
    assert all(value != value for value in broken)


def test_a_focused_window_passes_over_pasted_text_unless_there_is_nothing_else(device):
    table = torch.tensor([[100.0, -20]], device=device).repeat(600, 1)
    table[300:304] = torch.tensor([[1.0, 20], [3, 20], [5, 20], [1, 20]])
    regions = int32([[0, 0, 600, 2, 1, 1, 0, 0], [0, 0, 300, 2, 1, 1, 0, 0], [0, 0, 600, 12, 1, 1, 0, 0]], device)
    pooled = pool(table, int32([[0]], device), 1024, regions)[:, 0].tolist()
    assert pooled == pytest.approx([4, 100, 2.5], abs=0.01)


def test_the_focus_fades_in_unless_the_window_is_the_whole_region(device):
    table = torch.tensor([[0.0, 20]], device=device).repeat(400, 1)
    table[100, 0] = 16
    regions = int32([[0, start, 400, window, 1, 1, 0, 0] for start, window in [(100, 4), (97, 4), (100, 300)]], device)
    opening, later, whole = pool(table, int32([[0]], device), 1024, regions)[:, 0].tolist()
    assert (opening, later, whole) == pytest.approx((16 / 4 / 4, 16 / 4, 16 / 300), abs=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("window", [1, 4, 64])
def test_a_nan_inside_the_region_is_never_skipped(device, window):
    table = torch.ones(64, 2, device=device)
    table[20, 0] = torch.nan
    pooled = pool(
        table, int32([[0]], device), 64, regions_of([[0, 0, 64, window, -1], [0, 21, 64, window, -1]], device)
    )
    assert pooled.isnan().tolist() == [[True, False], [False, False]]


def test_offsets_beyond_32_bits(device):
    slot = 2**31 // 64 + 16
    table = torch.empty(slot + 16, 64, device=device)  # 8 GiB of address space, one page of it used
    weights = PackedWeights(torch.ones(1, 16, 64, device=device), torch.float32)
    project([torch.ones(1, 16, device=device)], weights, torch.tensor([slot], device=device), table)
    assert (table[slot] == 16).all()
    assert (pool(table, int32([[slot // 16]], device), 16, regions_of([[0, 0, 1, 1, -1]], device)) == 16).all()
