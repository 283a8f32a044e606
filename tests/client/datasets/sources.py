"""Datasets whose every sample can be checked."""

import re
from pathlib import Path

import numpy as np

from tests.support import KiB, pattern


class Patterns:
    """It counts this process's lookups."""

    def __init__(self, length, size=KiB):
        self.length, self.size, self.asked = length, size, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.asked.append(index)
        return pattern(index, self.size), index


def index_of(sample):
    array, index = sample
    assert np.array_equal(array, pattern(index, len(array))), "a wrong byte"
    return index


def indices_of(samples):
    return [index_of(sample) for sample in samples]


def private_bytes():
    return int(re.search(r"Private_Dirty: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]) * KiB
