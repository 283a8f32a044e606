import concurrent.futures
import multiprocessing

import pytest

import ipcmem


def _maker(kind):
    made = []

    def make(max_workers=2, method="fork", **options):
        made.append(kind(max_workers, multiprocessing.get_context(method), **options))
        return made[-1]

    yield make
    while made:
        made.pop().shutdown(cancel_futures=True)


@pytest.fixture
def ours(default_daemon):
    """Makes executors, which end with the test."""
    yield from _maker(ipcmem.ProcessPoolExecutor)


@pytest.fixture(params=["ipcmem", "standard"])
def both(request, default_daemon):
    """As `ours`, and then with the original, which shows that the test asks for its meaning."""
    yield from _maker((ipcmem if request.param == "ipcmem" else concurrent.futures).ProcessPoolExecutor)


@pytest.fixture
def gate(tmp_path):
    """A file that tasks wait for."""
    yield (path := tmp_path / "gate")
    path.touch()
