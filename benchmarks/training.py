"""Attaching to shared weights, and loading batches."""

import io
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import Row, in_a_fresh_process, interleave

LAYERS, WIDTH = 72, 2048  # 1.13 GiB of float32
WORKERS = 8
# A batch's shape and dtype, how many make an epoch, and the least ratio to torch's loader.
LOADS = [
    ((32, 3, 32, 32), "float32", 800, 1),
    ((64, 3, 128, 128), "uint8", 400, 1),
    ((64, 3, 224, 224), "uint8", 200, 1),
    ((256, 3, 224, 224), "float32", 48, 2),
]


def _model():
    import torch

    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def _time_weights(client, checkpoint, results):
    """CUDA is up beforehand on both sides. Each round attaches to a new copy, so nothing is mapped yet."""
    import safetensors.torch
    import torch

    from ipcmem.torch import load_module, share_module

    torch.ones(1, device="cuda").sum().item()
    original = _model()
    safetensors.torch.save_file(original.state_dict(), checkpoint)
    original.cuda()

    def milliseconds(load):
        started = time.perf_counter()
        model = load()
        torch.cuda.synchronize()
        elapsed = (time.perf_counter() - started) * 1e3
        assert all(torch.equal(a, b) for a, b in zip(model.parameters(), original.parameters(), strict=True))
        return elapsed

    def from_disk():
        with torch.device("meta"):
            model = _model()
        model.load_state_dict(safetensors.torch.load_file(checkpoint, device="cuda:0"), assign=True)
        return model

    def attach():
        client.store.clear()
        torch.cuda.synchronize()
        client.pool("cuda:0").trim()
        share_module(client, "model", original)  # maps it for writing; a reader's mapping is a separate import
        return milliseconds(lambda: load_module(client, "model"))

    results.put(interleave(rounds=5, ours=attach, disk=lambda: milliseconds(from_disk)))


def weights(client):
    with tempfile.TemporaryDirectory() as directory:
        took = in_a_fresh_process(_time_weights, client, Path(directory, "model.safetensors"))
    path, peer = "attach to a 1.13 GiB model on the GPU", "safetensors, warm cache"
    yield Row(path, took["ours"], peer, took["disk"], "ms", took["disk"] / took["ours"], at_least=10)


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
