"""Under MPS, a killed worker's kernels may run on. The workers here only say that they are under it."""

import pytest

import ipcmem
from tests.support import MiB, fill, kill, kill_server, linger, receive, wait_until

KINDS = ["host", pytest.param("device", marks=pytest.mark.gpu), pytest.param("pinned", marks=pytest.mark.gpu)]


def hold(pipe, pool, is_under_mps):
    session, buffer = pool._session, pool.empty(MiB)
    if is_under_mps:
        session.fences.declare_mps()
    if pool.kind == "host":  # as for a copy from a GPU
        session.segments.grant(buffer._reference.place[1], mapping=True, registering=True)
    pipe.send(place_of(buffer))
    if pipe.recv() == "exit":
        session.fences.prepare_exit()
        pipe.send("prepared")
    linger()


def place_of(buffer):
    """Its segment and offset."""
    return buffer._reference.place[1:3]


def overlap(buffers, place):
    return [b for b in buffers if place_of(b)[0] == place[0] and -b.nbytes < place_of(b)[1] - place[1] < MiB]


def end_a_holder(children, pool, is_under_mps=True, is_clean=False):
    buffers = pool.stats().buffers
    worker, pipe = children.talk(hold, pool, is_under_mps)
    place = receive(pipe)
    if is_clean:
        pipe.send("exit")
        receive(pipe)
    kill(worker)
    wait_until(lambda: pool.stats().buffers == buffers)
    return place


@pytest.mark.parametrize("kind", KINDS)
def test_its_block_is_not_handed_out_again_and_goes_back_with_its_segment(mortal, children, kind):
    pool = ipcmem.connect(mortal.address).register_pool("p", kind=kind, capacity=8 * MiB)
    neighbour = pool.empty(MiB)
    place = end_a_holder(children, pool)
    assert place_of(neighbour)[0] == place[0]
    for size in (MiB, MiB // 4):
        buffers = fill(lambda _, size=size: pool.empty(size))
        assert len(buffers) * size == 6 * MiB and not overlap(buffers, place)
        del buffers
        kill_server(mortal)
    del neighbour
    assert place_of(pool.empty(8 * MiB, timeout=30))[0] != place[0]


@pytest.mark.parametrize("how", [{"is_under_mps": False}, {"is_clean": True}])
def test_any_other_workers_block_is(client, children, how):
    pool = client.register_pool("p", kind="host", capacity=8 * MiB)
    neighbour = pool.empty(MiB)
    place = end_a_holder(children, pool, **how)
    assert overlap([neighbour, *fill(lambda _: pool.empty(MiB))], place)
