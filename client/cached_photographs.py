"""Two jobs train at once on JPEG photographs, with one copy of the decoded images. Needs torch and Pillow.

python client/cached_photographs.py [FOLDER] [--epochs N]

FOLDER has a subfolder of JPEG files for each class. Without one, the classes are four of scikit-image's sample
photographs, and the files are cut from those.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import ipcmem
from ipcmem.torch import DataLoader

DECODED, CROPPED = 64, 56


class Decoded:
    """The part of loading that gives the same result every time, and so may be cached."""

    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        path, label = self.files[index]
        with Image.open(path) as image:
            pixels = np.array(image.convert("RGB").resize((DECODED, DECODED)))
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous(), label


def random_crop(sample):
    (image, label), (top, left) = sample, torch.randint(DECODED - CROPPED + 1, (2,))
    return image[:, top : top + CROPPED, left : left + CROPPED], label


def open_samples(client):
    # The name says what the samples depend on, since the cache cannot see that change.
    return client.cache(Decoded(client.store["files"]), "4GiB", name=f"photographs at {DECODED}", transform=random_crop)


def train(address, seed, classes, epochs):
    """It has nothing from the other job but the daemon's address."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    client = ipcmem.connect(address)
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(open_samples(client), 16, shuffle=True, client=client, **options)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, classes)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for epoch in range(epochs):
        started, right = time.perf_counter(), 0
        for images, labels in loader:
            scores = model(images / 128 - 1)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            right += int((scores.argmax(1) == labels).sum())
        share, seconds = right / len(loader.dataset), time.perf_counter() - started
        print(f"job {seed}, epoch {epoch}: {share:.0%} right in {seconds:.2f} s\n", end="", flush=True)


def cut_sample_photographs(folder):
    from skimage import data

    corners = random.Random(0)
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        (folder / name).mkdir()
        pixels = getattr(data, name)()
        for number in range(100):
            top, left = (corners.randrange(extent - 280) for extent in pixels.shape[:2])
            Image.fromarray(pixels[top : top + 280, left : left + 280]).save(folder / name / f"{number}.jpg")
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    with ipcmem.Daemon() as daemon, tempfile.TemporaryDirectory() as scratch:
        client, folder = ipcmem.connect(daemon.address), options.folder or cut_sample_photographs(Path(scratch))
        classes = sorted(folder.glob("*/"))
        client.store["files"] = files = client.pack(
            (str(path), label)
            for label, subfolder in enumerate(classes)
            for path in sorted(subfolder.rglob("*"))
            if path.suffix.lower() in (".jpg", ".jpeg")
        )
        if not files:
            parser.error(f"{folder} has no subfolder with JPEG files")
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as jobs:
            for job in [jobs.submit(train, daemon.address, seed, len(classes), options.epochs) for seed in (1, 2)]:
                job.result()
        stats = open_samples(client).stats()
        print(f"{stats.hits + stats.misses} samples were read, and {stats.misses} decoded")
        print(f"the cache has {stats.items} of {len(files)} photographs, in {stats.nbytes / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
