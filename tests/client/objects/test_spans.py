"""A large value lies in several blocks, each with a segment of its own."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipcmem
from ipcmem.client.memory.base_pool import block_size
from ipcmem.client.objects import spans
from ipcmem.client.references.reference import locate
from ipcmem.settings.sizes import GiB
from tests.support import KiB, MiB, finish

ROOMY = 1 << 42


def blocks(sizes, largest=ROOMY, capacity=ROOMY):
    starts = [0, *accumulate(sizes)]
    cuts = spans.cuts(tuple(starts), largest, capacity)
    assert cuts[0] == 0 and cuts[-1] == len(sizes) and all(first < end for first, end in pairwise(cuts))
    return [starts[end] - starts[first] for first, end in pairwise(cuts)]


@given(
    st.lists(st.sampled_from([0, 512, MiB, 300 * MiB]) | st.integers(1, 4 * GiB), min_size=1, max_size=40),
    st.booleans(),
)
def test_every_piece_is_in_one_block_that_a_pool_can_give(sizes, is_tight):
    assert max(blocks(sizes, 4 * GiB, sum(sizes) if is_tight else ROOMY)) <= 4 * GiB


@given(st.lists(st.integers(4 * KiB, 64 * MiB), min_size=1, max_size=12), st.integers(8 * GiB, 64 * GiB))
def test_a_model_of_like_layers_wastes_little(layer, total):
    layer.append(16 * MiB)
    found = blocks(layer * (total // sum(layer)))
    assert min(found) >= spans.LEAST_BYTES and 5 <= len(found) <= 17
    assert sum(map(block_size, found)) <= 1.02 * sum(found)


def test_a_value_that_just_fits_its_pool_stays_whole():
    sizes = [33 * MiB] * 31
    assert len(blocks(sizes)) > 1 and sum(map(block_size, blocks(sizes))) > GiB
    assert blocks(sizes, capacity=2 * GiB) == [1023 * MiB]


def check(store, shift):
    value = store["large"]
    assert [(array.min(), array.max()) for array in value] == [(n + shift, n + shift) for n in range(19)]
    assert len({locate(array.ctypes.data)[0].place[1] for array in value}) == 2


def test_it_is_replaced_in_two_copies_of_memory_and_goes_with_its_name(client, host, children):
    value = [np.full(32 * MiB - 512 * n, n, "uint8") for n in range(19)]
    for _ in range(3):
        client.store["large"] = value
    assert host.stats().reserved < 2.05 * sum(array.nbytes for array in value) < 2 * block_size(19 * 32 * MiB - MiB)
    for array in client.store.get("large", writable=True):
        array += 1
    finish(children.start(check, client.store, 1))
    del client.store["large"], array
    assert not host.stats().used


def test_one_that_does_not_fit_leaves_the_old_value_and_no_block(client):
    pool = client.register_pool("tight", kind="host", capacity="800MiB")
    client.store.put("large", np.ones(MiB), pool=pool)
    with pytest.raises(ipcmem.PoolExhausted):
        client.store.put(
            "large", [np.zeros(256 * MiB, "uint8") for _ in range(3)] + [np.zeros(30 * MiB, "u1")], pool=pool
        )
    is_whole = client.store.pop("large").all()
    assert is_whole and not pool.stats().used
