"""A cache of decoded photographs: one hit, and the epochs of two jobs."""

import importlib.util
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import time
from multiprocessing.forkserver import ensure_running
from pathlib import Path
from unittest import mock

import numpy as np
from harness import KiB, MiB, Row, interleave, join_all
from packing import reading
from training import Photographs

_SHAPE, _IMAGES = (224, 224, 3), 4096
_BATCH, _SAMPLES_A_WORKER, _ROUNDS = 64, 768, 5

forkserver = multiprocessing.get_context("forkserver")


def hit(client):
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, "uint8", "w+", shape=(_IMAGES, *_SHAPE))
        mapped[:] = np.arange(_IMAGES, dtype="uint8").reshape(-1, 1, 1, 1)
        mapped.flush()
        images, labels = np.asarray(mapped), list(range(_IMAGES))  # indexing a memmap itself takes a microsecond more
        samples, indices = (
            client.cache(list(zip(images, labels, strict=True)), "1GiB"),
            random.Random(1).sample(labels, _IMAGES),
        )
        assert all(np.array_equal(image, images[label]) for _ in range(2) for image, label in samples)

        def copy():
            started = time.perf_counter()
            for index in indices:
                images[index].copy(), labels[index]
            return (time.perf_counter() - started) / _IMAGES * 1e6

        took = interleave(ours=reading(samples, indices), theirs=copy)
    path, ratio = "a hit on a 224x224x3 array and a label, shuffled", took["ours"] / took["theirs"]
    yield Row(path, took["ours"], "a copy out of an np.memmap", took["theirs"], "us", ratio, at_most=1.5)


def _anonymous_mebibytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * KiB / MiB


class _Contiguous(Photographs):
    """MONAI makes what it caches contiguous, which halves the time to collate it. So every rival gets that."""

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image.contiguous(), label


def _monais_cache(source, workers):
    from monai.data import CacheDataset
    from monai.transforms import Transform

    class Decode(Transform):  # it would take any other callable for a random one, and cache nothing
        def __call__(self, index):
            return source[index]

    return CacheDataset(range(len(source)), Decode(), num_workers=workers, progress=False, copy_cache=False)


def _job(client, way, workers, pipe):
    """Runs an epoch whenever it is told to, and answers with the seconds. The first includes making the dataset."""
    import torch

    from ipcmem.torch import DataLoader

    source = _Contiguous(_SAMPLES_A_WORKER * workers, "uint8")
    wanted = [source[index][0] for index in range(len(source.files))]
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"}
    pipe.send(_anonymous_mebibytes())
    pipe.recv()
    started, dataset = time.perf_counter(), source
    if way.startswith("MONAI"):
        dataset = _monais_cache(source, workers)
    elif way.startswith("cache"):
        dataset = client.cache(source, "8GiB", name=way)
    if way.endswith("our loader"):
        loader = DataLoader(dataset, _BATCH, client=client, pool="host", **options)
    else:
        loader = torch.utils.data.DataLoader(dataset, _BATCH, **options)
    while True:
        total = 0
        for images, indices in loader:
            total += int(indices.sum())
            assert torch.equal(images[-1], wanted[indices[-1] % len(wanted)])
        assert total == sum(range(len(source)))
        pipe.send((time.perf_counter() - started, _anonymous_mebibytes()))
        if not pipe.recv():
            break
        started = time.perf_counter()


class _Job:
    def __init__(self, client, way, workers):
        self.pipe, theirs = forkserver.Pipe()
        self.process = forkserver.Process(target=_job, args=(client, way, workers, theirs))
        self.process.start()
        theirs.close()
        self.began_with = self.pipe.recv()

    def epoch(self):
        self.pipe.send(True)
        seconds, mebibytes = self.pipe.recv()
        self.growth = mebibytes - self.began_with
        return seconds

    def end(self):
        self.pipe.send(False)
        join_all([self.process])


def epochs(client):
    workers = max(len(os.sched_getaffinity(0)) - 2, 2)
    ours, plain = ["cache, our loader", "cache, torch's loader"], "torch's loader without a cache"
    monai = ["MONAI, torch's loader"] * (importlib.util.find_spec("monai") is not None)
    forkserver.set_forkserver_preload(["ipcmem.torch", "monai"])
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):  # or each of MONAI's threads starts one for every core
        ensure_running()
    jobs = {way: _Job(client, way, workers) for way in (*ours, plain, *monai)}
    first = {way: job.epoch() for way, job in jobs.items()}
    later = interleave(_ROUNDS, **{way: job.epoch for way, job in jobs.items()})
    newcomers, growth = {way: [] for way in jobs}, {way: job.growth for way, job in jobs.items()}
    for _ in range(3):
        for way in jobs:
            newcomers[way].append((job := _Job(client, way, workers)).epoch())
            job.end()
    for job in jobs.values():
        job.end()
    timings = {"a first job's first epoch": first, "later epochs": later}
    timings["a second job's first epoch"] = {way: statistics.median(each) for way, each in newcomers.items()}
    for when, took in timings.items():
        for way, peer in ((way, peer) for way in ours for peer in (plain, *monai)):
            least = None if took is first or way != ours[0] else 5 if peer == plain else 1
            yield Row(
                f"{when}, {workers} workers: {way}", took[way], peer, took[peer], "s", took[peer] / took[way], least
            )
    caches = [client.cache(range(_SAMPLES_A_WORKER * workers), "8GiB", name=way) for way in ours]
    shared = caches[0].stats().nbytes / MiB + 2 * growth[ours[0]]
    for peer in monai:
        yield Row(
            "the memory of two jobs", shared, peer, 2 * growth[peer], "MiB", shared / 2 / growth[peer], at_most=0.6
        )
    for cache in caches:
        cache.delete()
