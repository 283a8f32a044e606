"""A message's copy in another daemon, as Ray's agents make it. No Ray is needed for that."""

import pickle
import uuid

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ipcmem
from ipcmem import protocol
from ipcmem.client.objects import crossing
from ipcmem.client.objects.contents import Access
from ipcmem.client.objects.parcel import Parcel, write_message
from ipcmem.protocol import MESSAGE_POOL
from tests.support import KiB, MiB, churn, holds, pattern, restart
from tests.support.audit import assert_nothing_leaked


@pytest.fixture
def far(own_daemon):
    """A second daemon's client."""
    yield (client := ipcmem.connect(own_daemon.address))
    assert_nothing_leaked(client)


def manifest_of(client, obj):
    (parcel := Parcel(client._session, obj)).plan(None)
    parcel.place(0)
    message = write_message(client.pool(MESSAGE_POOL), parcel, 0)
    contents = crossing.open_message(client._session, message.name)
    return contents, crossing.describe(contents)


def cross(client, far, obj, chunk_bytes=100_000, pool="host"):
    """The object as the other daemon's clients get it, and how many bytes crossed. The last chunk comes first."""
    _contents, manifest = manifest_of(client, obj)
    manifest, pools = pickle.loads(pickle.dumps(manifest)), [far.pool(pool)] * len(manifest.sizes)
    arrival, chunks = crossing.Arrival(far._session, manifest, pools, 0), list(manifest.chunks(chunk_bytes))
    sizes = [sum(stretch.size for stretch in chunk) for chunk in chunks]
    assert set(sizes[:-1]) <= {chunk_bytes}
    for chunk in reversed(chunks):
        arrival.write(chunk, crossing.read(client._session, chunk))
    return arrival.finish().load(Access.LAST), sum(sizes)


def test_a_buffer_of_any_backing_crosses_to_the_host_and_back(client, far, pool):
    there, crossed = cross(client, far, {"buffer": pool.copy_from(pattern(1, MiB + 3))})
    back, _ = cross(far, client, there, pool=pool.name)
    assert crossed == MiB + 3 and back["buffer"].pool is pool and holds(back["buffer"], 1)


def test_everything_that_a_parcel_can_hold_crosses(client, far, host):
    table = np.zeros(5000, [("id", "i4"), ("point", "f8", 3)])
    table["id"] = range(5000)
    sent = {
        "table": table,
        "empty": host.empty((0, 3)).numpy(),
        "nothing": np.empty(0),
        "bytes": pickle.PickleBuffer(pattern(1, 20 * KiB)),
        "shared": client.share([pattern(2, 50 * KiB), bytes(200 * KiB)]),
        "text": "x" * 100_000,
    }
    found, _ = cross(client, far, sent)
    assert np.array_equal(found["table"], table) and found["empty"].shape == (0, 3) and found["text"] == sent["text"]
    assert bytes(found["bytes"]) == pattern(1, 20 * KiB).tobytes() and not found["nothing"].size
    assert np.array_equal(found["shared"][0], pattern(2, 50 * KiB)) and found["shared"][1] == bytes(200 * KiB)


def test_a_pickle_that_is_too_large_for_a_message_crosses_in_chunks(client, far):
    data = pattern(1, MiB).tobytes() * 65
    found, crossed = cross(client, far, [data], 8 * MiB)
    assert found == [data] and crossed > len(data)


def test_tensors_over_one_storage_still_share_it(client, far, host, torch):
    whole = host.copy_from(np.arange(MiB, dtype="float32")).torch()
    (first, second), _ = cross(client, far, [whole[5000:6000], whole[9000:9500:2]])
    assert first.equal(whole[5000:6000]) and second.equal(whole[9000:9500:2])
    assert first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def test_views_of_one_block_cross_with_their_overlaps_and_little_else(client, far, host):
    whole = host.copy_from(np.arange(40_000)).numpy()

    @settings(suppress_health_check=list(HealthCheck))
    @given(
        st.lists(st.tuples(st.integers(0, 39_999), st.integers(0, 700), st.sampled_from([1, 3, -1, -2])), max_size=6)
    )
    def check(windows):
        views = [whole[start : start + length][::step] for start, length, step in windows]
        found, crossed = cross(client, far, views, 3000)
        assert crossed <= sum(8 * length + 1024 for _, length, _ in windows)
        for view, copy in zip(views, found, strict=True):
            assert np.array_equal(view, copy) and (not view.size or view.ctypes.data % 512 == copy.ctypes.data % 512)
            assert [np.shares_memory(view, other) for other in views] == [
                np.shares_memory(copy, each) for each in found
            ]

    check()


def test_a_block_that_has_been_used_again_is_not_read(client, host):
    contents, manifest = manifest_of(client, pattern(1, 64 * KiB))
    (chunk,) = manifest.chunks(MiB)
    del contents
    assert_nothing_leaked(client)
    others = churn(host, 64 * KiB)
    assert chunk[0].block[0] in [other._reference.name[0] for other in others]
    with pytest.raises(ipcmem.StaleBuffer):
        crossing.read(client._session, chunk)


@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_a_channel_is_refused(client, kind):
    with pytest.raises(TypeError, match="belongs to one daemon"):
        manifest_of(client, {"results": getattr(client, kind)()})


def test_a_stamped_value_gets_its_version_once_and_is_never_put_back(mortal):
    client, series = ipcmem.connect(mortal.address), uuid.uuid4()
    call, start = client._session.link.call, client.store.put("value", "local")

    def store(value, version, series=series):
        contents, _ = manifest_of(client, value)
        call(protocol.Bind("store", "value", *contents.message, stamp=protocol.Stamp(series, version)))
        return next(client.store.watch("value"))

    assert call(protocol.NextVersion("value")) == start + 1
    assert store("new", 50) == store("again", 50) == store("old", 49) == (50, "new")
    restart(mortal)
    assert store("old", 49) == (50, "new")
    assert store("another cluster's", 1, uuid.uuid4()) == (51, "another cluster's")
    del client.store["value"]
    assert call(protocol.NextVersion("another")) == 52
