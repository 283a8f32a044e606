"""Loading batches."""

import io
import os
import time

import numpy as np
from harness import Row, in_a_fresh_process, interleave

WORKERS = 8
# A batch's shape and dtype, how many make an epoch, and the least ratio to torch's loader.
LOADS = [
    ((32, 3, 32, 32), "float32", 800, 1),
    ((64, 3, 128, 128), "uint8", 400, 1),
    ((64, 3, 224, 224), "uint8", 200, 1),
    ((256, 3, 224, 224), "float32", 48, 2),
]


class Images:
    def __init__(self, image, count):
        self.image, self.count = image, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.image, index


class Photographs:
    """scikit-image's samples, as JPEG files of ImageNet's usual size. Each access decodes one and resizes it."""

    def __init__(self, count, dtype):
        from PIL import Image
        from skimage import data

        self.count, self.dtype, self.files = count, dtype, []
        for photograph in (data.astronaut(), data.chelsea(), data.coffee(), data.rocket()):
            Image.fromarray(photograph).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        import torch
        from PIL import Image

        image = Image.open(io.BytesIO(self.files[index % len(self.files)])).resize((224, 224), Image.BILINEAR)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).to(getattr(torch, self.dtype)), index


def _compare_loaders(client, dataset, size, workers):
    """Batches per second that reach the GPU."""
    import torch

    from ipcmem.torch import DataLoader

    options = {
        "num_workers": workers,
        "pin_memory": True,
        "persistent_workers": True,
        "multiprocessing_context": "fork",
    }
    ours = DataLoader(dataset, size, client=client, **options)
    theirs = torch.utils.data.DataLoader(dataset, size, **options)
    last = torch.stack([dataset[n][0] for n in range(len(dataset) - size, len(dataset))]).cuda()

    def per_second(loader):
        started, labels = time.perf_counter(), 0
        for batch, indices in loader:
            on_gpu, labels = batch.cuda(non_blocking=True), labels + indices.cuda(non_blocking=True).sum()
        assert labels.item() == sum(range(len(dataset))) and torch.equal(on_gpu, last)
        return len(loader) / (time.perf_counter() - started)

    return interleave(rounds=3, ours=lambda: per_second(ours), torch=lambda: per_second(theirs))


def _time_transport(client, results):
    import torch

    def compare(shape, dtype, batches):
        images = Images((255 * torch.rand(shape[1:])).to(getattr(torch, dtype)), shape[0] * batches)
        return _compare_loaders(client, images, shape[0], WORKERS)

    results.put([compare(*load[:3]) for load in LOADS])


def _time_decoding(client, workers, results):
    datasets = {dtype: Photographs(64 * 12 * workers, dtype) for dtype in ("uint8", "float32")}
    results.put({dtype: _compare_loaders(client, dataset, 64, workers) for dtype, dataset in datasets.items()})


def loader(client):
    for (shape, dtype, _, least), rate in zip(LOADS, in_a_fresh_process(_time_transport, client), strict=True):
        path = f"{'x'.join(map(str, shape))} {dtype} batches to the GPU, {WORKERS} workers"
        yield Row(path, rate["ours"], "torch, pin_memory", rate["torch"], "/s", rate["ours"] / rate["torch"], least)


def jpeg_loader(client):
    workers = max(len(os.sched_getaffinity(0)) - 2, 1)
    for dtype, rate in in_a_fresh_process(_time_decoding, client, workers).items():
        path = f"batches of 64 decoded JPEGs to the GPU, as {dtype}, {workers} workers"
        yield Row(path, rate["ours"], "torch, pin_memory", rate["torch"], "/s", rate["ours"] / rate["torch"])
