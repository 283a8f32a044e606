"""The soak in benchmarks/, cut short. Its exit status does not depend on how fast anything is."""

import re
import sys

import pytest

from tests.support import ROOT, run


def soak(pool, kills, server_kills):
    options = "--pool", pool, "--kills", kills, "--server-kills", server_kills, "--seed", 1
    report = run(sys.executable, ROOT / "benchmarks/soak.py", *options).stdout
    assert f"faults: {kills} kills" in report and f"servers: {server_kills} killed" in report and "passed" in report
    return report


def test_host_buffers_survive_kills_stops_interrupts_and_forks():
    assert re.search(r"[1-9]\d* stops, [1-9]\d* interrupts, [1-9]\d* forks", soak("host", 40, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["cuda:0", "pinned"])
def test_gpu_buffers_survive_kills_with_kernels_in_flight(memory):
    soak(memory, 6, 2)
