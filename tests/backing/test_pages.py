import errno
import mmap
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest

from ipcmem.backing import pages
from ipcmem.system import linux
from tests.support import MiB

SIZE = 70 * MiB + mmap.PAGESIZE


@pytest.fixture
def fd():
    yield (fd := linux.sealed_memfd("test", SIZE))
    os.close(fd)


def refuse_threads(_):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("lacking", [None, "_MADV_COLLAPSE", "_MADV_POPULATE_WRITE", "threads"])
def test_a_file_gets_every_page_whatever_the_kernel_lacks(fd, monkeypatch, lacking):
    if lacking == "threads":
        monkeypatch.setattr(threading.Thread, "start", refuse_threads)
    elif lacking:
        for name in {"_MADV_COLLAPSE", lacking}:
            monkeypatch.setattr(pages, name, 999)
    pages.fill(fd, SIZE, (filled := []).append)
    assert os.fstat(fd).st_blocks * 512 == sum(filled) == SIZE
    assert not np.frombuffer(mmap.mmap(fd, SIZE), "uint8").any()


def test_filling_a_part_takes_no_other_pages_and_changes_no_byte(fd):
    os.pwrite(fd, b"kept", 4 * MiB)
    pages.fill(fd, 6 * MiB, offset=4 * MiB)
    assert os.fstat(fd).st_blocks * 512 == 6 * MiB and os.pread(fd, 5, 4 * MiB) == b"kept\0"


def test_an_error_on_any_thread_reaches_the_caller(fd, monkeypatch):
    def fallocate(_fd, offset, _size):
        if offset == 32 * MiB:
            raise OSError(errno.ENOSPC, "no room")

    monkeypatch.setattr(pages, "_MADV_POPULATE_WRITE", 999)
    monkeypatch.setattr(os, "posix_fallocate", fallocate)
    with pytest.raises(OSError, match="no room"):
        pages.fill(fd, SIZE)


def test_a_client_maps_a_pool_by_huge_pages(host, fd):
    region = pages.map_file(fd, SIZE)
    os.pwrite(fd, b"\0", 0)
    can_collapse = not pages.libc.madvise(region.address, 2 * MiB, 25)
    region.unmap()
    if not can_collapse:
        pytest.skip("this kernel makes no huge pages of shared memory")
    address = (buffer := host.empty(64 * MiB)).ptr
    found = re.findall(
        r"(?ms)^(\w+)-(\w+) .*?^Rss: +(\d+).*?^ShmemPmdMapped: +(\d+)", Path("/proc/self/smaps").read_text()
    )
    ((resident, huge),) = [
        (int(rss), int(huge)) for low, high, rss, huge in found if int(low, 16) <= address < int(high, 16)
    ]
    assert resident * 1024 >= buffer.nbytes and huge  # a fragmented machine may not have one for every part
