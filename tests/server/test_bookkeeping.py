"""The parts that need no daemon: sizes, size classes, free space and the memory limit."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipcmem.backing import headroom
from ipcmem.server.allocator.space import FreeSpace
from ipcmem.server.ledger import class_size, size_class
from ipcmem.settings.durations import parse_duration
from ipcmem.settings.sizes import format_size, parse_size
from ipcmem.system import driver
from tests.support import GiB, KiB, MiB


@pytest.mark.parametrize(
    "text", ["8GiB", "8Gi", "8 gigabytes", "8 gib", "8GB", "8G", " 8192 MiB ", "8589934592", 8 * GiB, 8.0 * GiB]
)
def test_sizes_as_people_write_them(text):
    assert parse_size(text) == 8 * GiB


@pytest.mark.parametrize("text", ["", "GiB", "1,5G", "1.5", "-1G", "8 Gbit", "1e9", "0.1B"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(ValueError, match="size"):
        parse_size(text)


@pytest.mark.parametrize(
    "text", ["5400", "90min", "1.5h", " 1.5 Hours ", "5400 s", "1h30m", "1 hr 30 mins", "5400000ms"]
)
def test_durations_as_people_write_them(text):
    assert parse_duration(text, "age") == 5400


@pytest.mark.parametrize("text", ["", "min", "-5s", "-5", "nan", "1,5h", "1h30", "2 months", "1" * 10_000 + "x"])
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(ValueError, match=r"age '.* is not a duration"):
        parse_duration(text, "age")


def test_a_mismatch_of_bindings_and_driver_is_named():
    assert driver.mismatch(12090, 12050) is driver.mismatch(12090, 13000) is driver.mismatch(13050, 13000) is None
    assert "for CUDA 13, but the NVIDIA driver is for CUDA 12.8" in driver.mismatch(13000, 12080)
    assert "need 12.5" in driver.mismatch(12090, 12040)


def test_a_mig_instance_is_named_by_its_uuid():
    uuid = "8a6b1c52-7c0e-5d3f-9b41-2f6e0c9d7a13"
    assert driver.parse_device(f"MIG-{uuid}") == f"GPU-{uuid}"


def test_sizes_are_printed_short():
    assert [format_size(n) for n in (0, 1023, KiB, 100 * MiB, 3 * GiB // 2)] == [
        *("0 B", "1023 B", "1 KiB", "100 MiB", "1.5 GiB")
    ]


@given(st.integers(0, 42).flatmap(lambda bits: st.integers(1, 1 << bits)))
def test_a_size_gets_the_smallest_class_that_fits_with_little_waste(size):
    number = size_class(size)
    block = class_size(number)
    assert size <= block <= 1 << 42 and block % 512 == 0
    assert number == 0 or class_size(number - 1) < size
    assert block - size < max(512, size / 8)


def test_a_hole_takes_whole_pages_of_the_gaps_and_is_never_used_again():
    space = FreeSpace(64 * KiB)
    first, _, last = space.take(512)[0], space.take(20 * KiB), space.take(512, from_end=True)[0]
    space.give_back(512, 20 * KiB)
    assert (first, last, space.pages(4 * KiB)) == (0, 64 * KiB - 512, 56 * KiB)
    assert space.give_up(9 * KiB, 4 * KiB) == [(52 * KiB, 8 * KiB)]
    assert space.give_up(GiB, 4 * KiB) == [(4 * KiB, 48 * KiB)]
    assert (space.size, space.free, space.largest_gap) == (8 * KiB, 7 * KiB, 3.5 * KiB)


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 4)) | st.integers(0, 100), max_size=80))
def test_free_space_never_overlaps_and_merges_whole(steps):
    space, taken = FreeSpace(200), []
    for step in steps:
        if isinstance(step, tuple):
            fits = space.largest_gap >= step[0]
            offsets = space.take(*step)
            assert bool(offsets) == fits
            taken += [(offset, step[0]) for offset in offsets]
        elif taken:
            space.give_back(*taken.pop(step % len(taken)))
        used = [byte for start, size in taken for byte in range(start, start + size)]
        assert len(used) == len(set(used)) == 200 - space.free and all(0 <= byte < 200 for byte in used)
    for block in taken:
        space.give_back(*block)
    assert space.largest_gap == 200


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b\n",
            "sys/fs/cgroup/a/b/memory.max": "max\n",
            "sys/fs/cgroup/a/memory.max": "1000\n",
            "sys/fs/cgroup/a/memory.current": "700\n",
            "sys/fs/cgroup/a/memory.stat": "shmem 400\ninactive_file 100\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/unseen\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
            "sys/fs/cgroup/memory/memory.stat": "total_active_file 100\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_every_enclosing_cgroup_limits_the_headroom(tmp_path, files):
    for name, text in {"proc/meminfo": "MemTotal: 8 kB\nMemAvailable: 4 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(headroom.limits(tmp_path)) == [(8192, 4096), (1000, 400)]


def test_what_is_taken_out_of_a_space_is_only_what_was_free():
    space = FreeSpace(8 * MiB)
    space.take(2 * MiB)
    assert space.take_out([(MiB, 2 * MiB), (5 * MiB, MiB)]) == 2 * MiB and space.take_out([(5 * MiB, MiB)]) == 0
    assert [*space.take(2 * MiB), *space.take(2 * MiB), *space.take(1)] == [3 * MiB, 6 * MiB]
