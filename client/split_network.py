"""A ResNet-50 in two processes, which sends its activations just as torch made them.

python split_network.py [IMAGE ...] [--batches 1 16 128]

It reports images per second for each way of sending them, and checks every output against that of one process.
The weights are random. So are the images, unless you name some, which needs Pillow.
"""

import argparse
import os
import statistics
import sys
import time

import numpy as np
import torch
import torch.multiprocessing
from torch import nn

import ipcmem
import ipcmem.torch.multiprocessing
from ipcmem.torch import load_module, share_module

ALONE = "one process"
DISTINCT_BATCHES = 3


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        narrow = convolution(inputs, width, 1), nn.ReLU(True), convolution(width, width, 3, stride), nn.ReLU(True)
        self.path = nn.Sequential(*narrow, convolution(width, 4 * width, 1))
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return self.path(x).add_(self.shortcut(x)).relu_()


def group(inputs, width, blocks, stride):
    return [Bottleneck(inputs, width, stride), *(Bottleneck(4 * width, width, 1) for _ in range(blocks - 1))]


def resnet50():
    """As two halves."""
    stem = convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000)
    front = nn.Sequential(*stem, *group(64, 64, 3, 1), *group(256, 128, 4, 2))
    return nn.Sequential(front, nn.Sequential(*group(512, 256, 6, 2), *group(1024, 512, 3, 2), *head))


def read_images(paths, size):
    if not paths:
        return torch.rand(8, 3, size, size)
    from PIL import Image

    pixels = np.stack([np.asarray(Image.open(path).convert("RGB").resize((size, size))) for path in paths])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def batches_of(images, size):
    """Each differs from the others, also in brightness, so that a stale or misplaced one shows."""
    picks = [(torch.arange(size) + n) % len(images) for n in range(DISTINCT_BATCHES)]
    return [(images[pick] * (1 - n / 8)).contiguous(memory_format=torch.channels_last) for n, pick in enumerate(picks)]


def rounds(options, queues):
    """The ways take turns. Round 0 warms up."""
    return [(turn, way) for turn in range(options.rounds + 1) for way in (ALONE, *queues)]


@torch.inference_mode()
def first_half(client, options, queues, barrier):
    front = load_module(client, "network")[0]
    for size in options.batches:
        batches = batches_of(client.store["images"], size)
        for _, way in rounds(options, queues):
            barrier.wait()
            for step in range(options.steps if way != ALONE else 0):
                queues[way].put(front(batches[step % len(batches)]))
    barrier.wait()  # torch.multiprocessing's tensors would vanish with this process


@torch.inference_mode()
def second_half(client, options, queues, barrier):
    front, back = load_module(client, "network")
    print(f"| batch | {' | '.join([ALONE, *queues])} |\n|{'---|' * (len(queues) + 2)}")
    right = total = 0
    for size in options.batches:
        batches, rates = batches_of(client.store["images"], size), {}
        expected = [back(front(batch)) for batch in batches]
        assert not torch.equal(expected[0], expected[1]), "the outputs do not depend on the images"
        for turn, way in rounds(options, queues):
            barrier.wait()
            started, matches = time.perf_counter(), []
            for step in range(options.steps):
                activations = front(batches[step % len(batches)]) if way == ALONE else queues[way].get(timeout=300)
                matches.append((back(activations) == expected[step % len(batches)]).all())
            right, total = right + torch.stack(matches).sum().item(), total + options.steps
            if turn:
                rates.setdefault(way, []).append(size * options.steps / (time.perf_counter() - started))
        print(f"| {size} | {' | '.join(f'{statistics.median(each):,.0f}' for each in rates.values())} |", flush=True)
    del activations
    barrier.wait()
    print(f"{right} of {total} outputs equal those of one process")
    sys.exit(right != total)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", nargs="*", metavar="IMAGE")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 128], help="the sizes to try")
    parser.add_argument("--steps", type=int, default=60, help="batches in a round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, default=224, help="of an image's side")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    like = {"device": options.device, "dtype": torch.float32 if options.device == "cpu" else torch.float16}
    images = read_images(options.images, options.size).to(**like)
    network = resnet50().to(**like, memory_format=torch.channels_last)
    with torch.no_grad():
        for _ in range(10):  # gives batch norm its statistics
            network(batches_of(images, 4)[0])

    with ipcmem.Daemon() as daemon:
        os.environ["IPCMEM_ADDRESS"] = daemon.address  # where the drop-in looks
        client, context = ipcmem.connect(), torch.multiprocessing.get_context("spawn")
        share_module(client, "network", network.eval())
        client.store["images"] = images
        queues = {
            "torch.multiprocessing": context.Queue(4),
            "ipcmem's drop-in": ipcmem.torch.multiprocessing.get_context("spawn").Queue(4),
            "ipcmem's queue": client.queue(maxsize=4),
        }
        shared = client, options, queues, context.Barrier(2, timeout=300)
        halves = [context.Process(target=half, args=shared, daemon=True) for half in (first_half, second_half)]
        for half in halves:
            half.start()
        halves[1].join()
        halves[0].join(0 if halves[1].exitcode else None)
        return halves[1].exitcode


if __name__ == "__main__":
    sys.exit(main())
