"""How much a pool reserves, and how often it is asked, as sizes vary and time passes. See simulation.py."""

import random

import pytest

from ipcmem.client.memory.base_pool import take_from
from tests.server.simulation import Simulation, traces
from tests.support import GiB, KiB, MiB

TRACES = traces()
either_kind = pytest.mark.parametrize("holes", [True, False], ids=["host", "device"])


@either_kind
@pytest.mark.parametrize("name", TRACES)
def test_a_pool_reserves_at_most_twice_the_peak_and_64_mebibytes(name, holes):
    simulation, peak = Simulation(holes=holes), 0
    for live in simulation.replay(*TRACES[name]):
        peak = max(peak, live)
        assert simulation.most_reserved <= 2 * peak + 64 * MiB


@pytest.mark.parametrize("way", [{"holes": True}, {}, {"reserve": True}], ids=["host", "device", "reserved"])
@pytest.mark.parametrize("name", sorted(set(TRACES) - {"bursts", "two kinds of burst"}))
def test_a_warm_pool_of_twice_the_peak_is_seldom_asked(name, way):
    sizes, depth = TRACES[name]
    peak = max(Simulation().replay(sizes, depth))
    # Without holes, a rare buffer of half the peak can find a small one in every segment that would hold it.
    simulation = Simulation((3 if name == "a long tail" and not way else 2) * peak, **way)
    max(simulation.replay(sizes * 2, depth))
    warm = simulation.requests
    max(simulation.replay(sizes, depth))
    assert simulation.requests - warm <= len(sizes) * (0.03 if name == "a long tail" else 0.01)


def test_survivors_do_not_make_a_host_pool_pass_its_bound():
    simulation, kept, peak = Simulation(holes=True), [], 0
    for size in (16 * KiB, 100 * KiB, 700 * KiB, 4 * MiB, 20 * MiB, 90 * MiB):
        held = [simulation.allocate(size) for _ in range(400 * MiB // size)]
        peak = max(peak, simulation.arena.survey(simulation.now).used)
        kept += held[::30]
        del held
        simulation.wait(2)
    assert simulation.most_reserved <= 2 * peak + 64 * MiB


@either_kind
@pytest.mark.parametrize(
    "name", ["random", "alternating", "buckets", "random and small", "sawtooth", "two kinds of burst"]
)
def test_a_steady_pipeline_is_left_alone(name, holes):
    simulation, (sizes, depth) = Simulation(holes=holes), TRACES[name]

    def run_for_a_minute():
        until = simulation.now + 60
        while simulation.now < until:
            max(simulation.replay(sizes, depth))
            simulation.wait(1)

    run_for_a_minute()
    warm = simulation.growths, simulation.arena.size
    run_for_a_minute()
    assert (simulation.growths, simulation.arena.size) == warm


@either_kind
def test_a_cycle_of_sizes_keeps_the_blocks_that_only_smaller_sizes_borrow(holes):
    for seed in range(30):
        simulation, rng = Simulation(holes=holes), random.Random(seed)
        cycle = [int(2 ** rng.uniform(20, 26)) for _ in range(40)]
        for number, _ in enumerate(simulation.replay(cycle * 60, 4)):
            if number % 10 == 0:
                simulation.wait(1)
            if number == 1200:
                warm = simulation.growths
        assert simulation.growths == warm


@either_kind
def test_a_refused_request_does_not_count_towards_the_peak(holes):
    simulation = Simulation(GiB, holes)
    kept = simulation.allocate(MiB)
    assert kept and not simulation.allocate(GiB)
    simulation.wait(2)
    peak = MiB + max(simulation.replay([n * MiB for n in (8, 12, 16, 24, 32, 48, 64, 80)], 0))
    assert simulation.most_reserved <= 2 * peak + 64 * MiB


@either_kind
@pytest.mark.parametrize("sizes", [[KiB, MiB, 6 * MiB, 8 * MiB], [KiB, MiB, *[8 * MiB] * 127]], ids=["16", "1024"])
def test_a_few_small_buffers_share_one_segment(holes, sizes):
    simulation = Simulation((sum(sizes) // (8 * MiB) + 1) * 8 * MiB, holes)
    assert max(simulation.replay(sizes, len(sizes))) == sum(sizes)


@either_kind
def test_a_few_distinct_sizes_ask_once_each(holes):
    simulation, sizes = Simulation(holes=holes), [4 * KiB, MiB, 16 * MiB, 32 * MiB, 64 * MiB]
    max(simulation.replay(sizes * 3 + sizes[::-1], 0))
    assert simulation.requests == len(sizes)


@either_kind
def test_a_pipeline_that_drains_while_its_producer_asks_still_gets_its_blocks(holes):
    simulation, in_flight = Simulation(holes=holes), []
    while len(in_flight) < 16 and simulation.requests < 100:
        if reference := take_from(simulation.pool, 64 * MiB):
            in_flight.append(reference)
        else:
            in_flight.clear()
            simulation.make_room(64 * MiB)
        del reference
    assert simulation.requests <= 16 and simulation.arena.size <= 20 * 64 * MiB


@either_kind
def test_a_burst_every_25_seconds_is_steady(holes):
    simulation = Simulation(holes=holes)
    for _ in range(5):
        max(simulation.replay([16 * MiB] * 32, 32))
        simulation.wait(25)
    assert not simulation.arena.releases


@either_kind
def test_memory_goes_back_30_seconds_after_its_last_use(holes):
    simulation = Simulation(holes=holes)
    held = [simulation.allocate(size) for size in (KiB, MiB, 16 * MiB) * 32]
    simulation.wait(100)
    held.clear()
    simulation.wait(29)
    assert simulation.arena.size >= 17 * 32 * MiB
    simulation.wait(2)
    assert simulation.arena.size == 0


@either_kind
@pytest.mark.parametrize("size", [16 * MiB, 5 * MiB], ids=["its own size", "one that borrows"])
def test_a_trickle_does_not_keep_a_bursts_memory(holes, size):
    simulation, rng = Simulation(holes=holes), random.Random(2)
    max(simulation.replay([rng.randrange(16 * MiB, 64 * MiB) for _ in range(500)], 16))
    simulation.wait(70, lambda: max(simulation.replay([size] * 20, 7)))
    assert simulation.arena.size <= 2 * 8 * size + 64 * MiB


def test_a_host_pool_gives_back_the_memory_around_its_survivors():
    simulation = Simulation(holes=True)
    kept = [simulation.allocate(MiB) for _ in range(1000)][::50]
    simulation.wait(32)
    assert simulation.arena.size == len(kept) * MiB


@either_kind
@pytest.mark.parametrize("size", [64 * KiB, 16 * MiB, 512 * MiB])
def test_the_amount_to_keep_stays_warm(holes, size):
    simulation = Simulation(holes=holes, keep=128 * MiB)
    max(simulation.replay([size] * (512 * MiB // size), GiB))
    simulation.wait(100)
    assert 128 * MiB <= simulation.arena.size <= (160 * MiB if holes or size < 512 * MiB else size)
    growths = simulation.growths
    max(simulation.replay([min(size, 16 * MiB)] * (128 * MiB // min(size, 16 * MiB)), GiB))
    assert simulation.growths == growths


@pytest.mark.parametrize("way", [{"holes": True}, {}, {"reserve": True}], ids=["host", "device", "reserved"])
@pytest.mark.parametrize("seed", range(5))
def test_small_long_lived_buffers_do_not_block_a_large_one(way, seed):
    simulation, rng, kept = Simulation(256 * MiB, **way), random.Random(seed), []
    for _ in range(6):
        for live in simulation.replay(iter(lambda: rng.randrange(256 * KiB, 4 * MiB), None), GiB):
            kept += [simulation.allocate(rng.randrange(KiB, 64 * KiB))] if rng.random() < 0.3 else []
            if live > 170 * MiB:
                break
    simulation.wait(2)
    assert all(kept) and simulation.allocate(128 * MiB)


@either_kind
@pytest.mark.parametrize("first", [100 * KiB, 3 * MiB, 16 * MiB, 40 * MiB])
@pytest.mark.parametrize("second", [64 * KiB, 2 * MiB, 12 * MiB, 28 * MiB])
def test_a_pool_that_one_size_has_filled_takes_its_capacity_of_another(holes, first, second):
    simulation = Simulation(256 * MiB, holes)
    simulation.fill(first)
    simulation.wait(2)
    assert len(simulation.fill(second)) >= 256 * MiB // second * 0.98


def test_loans_take_nothing_from_a_host_pools_capacity():
    simulation = Simulation(512 * MiB, holes=True)
    max(simulation.replay(*TRACES["random"]))
    simulation.wait(2)
    assert len(simulation.fill(18 * MiB)) == 512 // 18


@either_kind
def test_buffers_that_are_all_kept_get_no_larger_blocks_than_they_need(holes):
    simulation = Simulation(holes=holes)
    live = max(simulation.replay(TRACES["random"][0][:500], GiB))
    assert simulation.most_reserved <= 1.35 * live
