"""Whole kernels, as NVIDIA's compiler writes them, under several schedules."""

import numpy as np
import pytest

from tests.simulator.toolchain import compile_cuda, run
from tools.simulator import SimulationError

SOURCE = r"""
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)
#define FULL 0xffffffffu

KERNEL match_histogram(const unsigned* keys, unsigned* bins, unsigned count) {
    unsigned inside = __ballot_sync(FULL, INDEX < count);
    if (INDEX >= count) return;
    unsigned key = keys[INDEX], peers = __match_any_sync(inside, key);
    unsigned total = __reduce_add_sync(peers, 1u);
    if (__ffs(peers) - 1 == threadIdx.x % 32) atomicAdd(bins + key, total);
}

KERNEL shared_histogram(const unsigned* __restrict__ keys, unsigned* bins, unsigned count) {
    __shared__ unsigned own[16];
    if (threadIdx.x < 16) own[threadIdx.x] = 0;
    __syncthreads();
    for (unsigned i = INDEX; i < count; i += gridDim.x * blockDim.x) atomicAdd(own + keys[i], 1);
    __syncthreads();
    if (threadIdx.x < 16) atomicAdd(bins + threadIdx.x, own[threadIdx.x]);
}

KERNEL shuffle_sum(const double* values, double* total) {
    extern __shared__ double partial[];
    double sum = values[INDEX];
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(FULL, sum, step);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x) return;
    for (int warp = 1; warp < blockDim.x / 32; warp++) sum += partial[warp];
    atomicAdd(total, sum);
}

KERNEL product(const unsigned* factors, unsigned* result) {
    if (threadIdx.x % 32) return;
    unsigned seen = *(volatile unsigned*)result, expected;
    do {
        expected = seen;
        seen = atomicCAS(result, expected, expected * factors[INDEX / 32]);
    } while (seen != expected);
}

KERNEL collatz(unsigned* values) {
    unsigned steps = 0;
    for (unsigned long long n = values[INDEX]; n != 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
    values[INDEX] = steps;
}

__device__ const short TABLE[4] = {-3, 5, -7, 11};

KERNEL vectors(const float4* wide, const char2* narrow, double2* out) {
    float4 a = wide[INDEX];
    char2 b = narrow[INDEX];
    out[INDEX] = {a.x - a.w + b.x, a.y * a.z + b.y * TABLE[INDEX % 4]};
}

KERNEL locked_increment(unsigned* lock, volatile unsigned* counter) {
    while (atomicExch(lock, 1)) __nanosleep(20);
    __threadfence();
    *counter = *counter + 1;
    __threadfence();
    atomicExch(lock, 0);
}

KERNEL careless_increment(volatile unsigned* counter) {
    if (threadIdx.x == 0)
        for (int round = 0; round < 20; round++) *counter = *counter + 1;
}

// A tile's state is its total (1) or its inclusive prefix (2) in the high word.
KERNEL scan(unsigned* values, volatile unsigned long long* states, unsigned* ticket, int trusting) {
    unsigned lane = threadIdx.x, tile = blockIdx.x;
    if (!trusting) tile = __shfl_sync(FULL, lane ? 0 : atomicAdd(ticket, 1), 0);
    unsigned sum = values[tile * 32 + lane], before = 0;
    for (int step = 1; step < 32; step *= 2) {
        unsigned other = __shfl_up_sync(FULL, sum, step);
        if (lane >= step) sum += other;
    }
    if (lane == 31) {
        states[tile] = 1ull << 32 | sum;
        for (int other = tile - 1; other >= 0; other--) {
            unsigned long long state;
            while (!(state = states[other])) __nanosleep(20);
            before += state;
            if (state >> 32 == 2) break;
        }
        states[tile] = 2ull << 32 | (before + sum);
    }
    values[tile * 32 + lane] = sum + __shfl_sync(FULL, before, 31);
}
"""

seeds = pytest.mark.parametrize("seed", range(3))


def launch(name, *arguments, **options):
    return run(compile_cuda(SOURCE), *arguments, name=name, **options)


def integers(seed, limit, count):
    return np.random.default_rng(seed).integers(limit, size=count, dtype=np.uint32)


@seeds
@pytest.mark.parametrize("name", ["match_histogram", "shared_histogram"])
def test_histogram(name, seed):
    keys, bins = integers(seed, 16, 1001), np.zeros(16, np.uint32)
    launch(name, keys, bins, np.uint32(keys.size), blocks=11, threads=96, seed=seed)
    assert bins.tolist() == np.bincount(keys).tolist()


def test_counts_are_of_lanes():
    keys, bins = np.arange(64, dtype=np.uint32) % 4, np.zeros(4, np.uint32)
    counts = launch("match_histogram", keys, bins, np.uint32(40), threads=64)
    assert counts["match.any.sync.b32"] == 40
    assert counts["atom.global.add.u32"] == 8
    assert counts["ret"] == 64


@seeds
def test_shuffle_sum(seed):
    values, total = integers(seed, 1000, 1280).astype(float), np.zeros(1)
    launch("shuffle_sum", values, total, blocks=10, threads=128, shared_bytes=32, seed=seed)
    assert total[0] == values.sum()


@seeds
def test_compare_and_swap_retries_across_warps(seed):
    factors, result = integers(seed, 1000, 400) | 1, np.ones(1, np.uint32)
    counts = launch("product", factors, result, blocks=50, threads=256, seed=seed)
    assert result[0] == factors.prod(dtype=np.uint32)
    assert counts["atom.global.cas.b32"] > factors.size


@seeds
def test_divergent_loop(seed):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    values = np.arange(1, 201, dtype=np.uint32)
    launch("collatz", values, blocks=4, threads=50, seed=seed)
    assert values.tolist() == [steps(n) for n in range(1, 201)]


def test_vectors_and_tables():
    wide = integers(0, 100, (64, 4)).astype(np.float32)
    narrow, out = integers(1, 256, (64, 2)).astype(np.int8), np.zeros((64, 2))
    launch("vectors", wide, narrow, out, threads=64)
    assert (out[:, 0] == wide[:, 0] - wide[:, 3] + narrow[:, 0]).all()
    assert (
        out[:, 1] == wide[:, 1] * wide[:, 2] + narrow[:, 1] * np.tile([-3, 5, -7, 11], 16)
    ).all()


@seeds
def test_lanes_of_a_warp_can_share_a_lock(seed):
    lock, counter = np.zeros(1, np.uint32), np.zeros(1, np.uint32)
    launch("locked_increment", lock, counter, blocks=2, threads=64, seed=seed)
    assert counter[0] == 128


def careless_total(seed):
    counter = np.zeros(1, np.uint32)
    launch("careless_increment", counter, blocks=50, seed=seed)
    return counter[0]


def test_an_increment_that_is_not_atomic_loses_updates():
    assert all(careless_total(seed) < 1000 for seed in range(5))


def test_the_seed_decides_the_schedule():
    totals = [careless_total(seed) for seed in range(5)]
    assert totals == [careless_total(seed) for seed in range(5)]
    assert len(set(totals)) > 1


def scan(values, trusting, **options):
    tiles = values.size // 32
    states, ticket = np.zeros(tiles, np.uint64), np.zeros(1, np.uint32)
    return launch("scan", values, states, ticket, np.int32(trusting), blocks=tiles, **options)


@seeds
@pytest.mark.parametrize("resident", [4, 40])
def test_look_back_with_tickets_waits_and_finishes(seed, resident):
    values = integers(seed, 1000, 6400)
    expected = values.cumsum()
    counts = scan(values, False, seed=seed, resident=resident)
    assert (values == expected).all()
    assert counts["nanosleep.u32"] > 0


def test_look_back_that_trusts_block_order_never_finishes():
    with pytest.raises(SimulationError, match=r"livelock.*blocks yet to start"):
        scan(integers(0, 1000, 6400), True)
