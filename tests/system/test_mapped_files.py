import contextlib
import fcntl
import mmap
import os
from pathlib import Path

import numpy as np
import pytest

from ipcmem.system.mapped_files import NOWHERE, places_of
from tests.support import MiB, descriptors, pattern


@pytest.fixture
def path(short_path):
    pattern(1, MiB).tofile(path := Path(short_path, "a file é"))
    if read([np.memmap(path, mode="r")]) == [None]:
        pytest.skip("this kernel or file system does not tell which file a mapping is of")
    return path


def read(arrays):
    """From their files; None for one that has none."""
    with contextlib.ExitStack() as files:
        places = places_of([(array.ctypes.data, array.nbytes) for array in arrays], files)
        return [
            None if place == NOWHERE else os.pread(place[0], array.nbytes, place[1])
            for array, place in zip(arrays, places, strict=True)
        ]


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_mapping_is_found_in_its_file_whether_it_was_read_or_not(path, mode):
    mapped = np.memmap(path, mode=mode, offset=3 * mmap.PAGESIZE + 5)
    parts, before = [mapped[:7], mapped[100_001:300_000], mapped[-1:]], descriptors()
    assert read(parts) == [part.tobytes() for part in parts] == read(parts)
    assert read([np.ones(MiB), mapped[:0]]) == [None, None] and descriptors() <= before


@pytest.mark.parametrize("at", [0, 5 * mmap.PAGESIZE, -1])
def test_a_write_to_a_private_mapping_is_not_in_the_file(path, at):
    private, shared = (np.memmap(path, mode=mode)[100 : MiB // 2 + 1] for mode in ("c", "r+"))
    private[at] += 1
    shared[at] += 2
    assert read([private, private.base[-1000:], shared]) == [None, private.base[-1000:].tobytes(), shared.tobytes()]


def test_a_file_that_has_been_replaced_is_not_taken_for_the_new_one(path):
    mapped = np.memmap(path, mode="r")
    for name in ("new", f"{path.name} (deleted)"):
        pattern(2, MiB).tofile(path.with_name(name))
    path.with_name("new").replace(path)
    assert read([mapped]) == [None]


def test_a_lock_on_the_file_stays(path):
    mapped = np.memmap(path, mode="r")
    with open(path, "r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert read([mapped]) == [None] and f":{path.stat().st_ino} " in Path("/proc/locks").read_text()
