"""A ResNet-50 in two processes, which sends its activations just as torch made them, with no option set.

python split_network.py [IMAGE ...] [--batches 1 16 128]

The first half overlaps its streams as a real pipeline stage does. A side stream prefetches the next batch of images,
and the outputs come back through NCCL, so a receive is pending during every send. On the CPU they come through Gloo.

It reports images per second for each way of sending, and checks every output against that of one process. The weights
are random. So are the images, unless you name some, which needs Pillow.
"""

import argparse
import multiprocessing.connection
import os
import statistics
import sys
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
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
        return torch.randint(0, 256, (8, size, size, 3), dtype=torch.uint8)
    from PIL import Image

    return torch.from_numpy(np.stack([Image.open(path).convert("RGB").resize((size, size)) for path in paths]))


def batches_of(images, size):
    """Each differs from the others, also in brightness, so that a stale or misplaced one shows."""
    picks = [(torch.arange(size) + n) % len(images) for n in range(DISTINCT_BATCHES)]
    return [images[pick] // (n + 1) for n, pick in enumerate(picks)]


def as_input(batch, options):
    return batch.to(options.device, non_blocking=True).permute(0, 3, 1, 2).to(options.dtype) / 255


def prefetched(batches, options, side):
    """Yields each step's input, while the next one's is on its way to the GPU."""
    streams = torch.get_device_module(options.device)

    def fetch(step):
        with streams.stream(side):
            return as_input(batches[step % len(batches)], options)

    coming = fetch(0)
    for step in range(options.steps):
        streams.current_stream().wait_stream(side)
        if coming.is_cuda:
            coming.record_stream(streams.current_stream())
        ready, coming = coming, fetch(step + 1)
        yield ready


def join(rank, options, folder):
    """Two NCCL ranks can share a GPU if each claims a host of its own. They talk over loopback."""
    os.environ.update(NCCL_HOSTID=f"half-{rank}", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    backend = "gloo" if options.device == "cpu" else "nccl"
    dist.init_process_group(backend, init_method=f"file://{folder}/ranks", rank=rank, world_size=2)
    (dist.send if rank else dist.recv)(torch.zeros(1, device=options.device), 1 - rank)


def rounds(options, queues):
    """The ways take turns. Round 0 warms up."""
    return [(turn, way) for turn in range(options.rounds + 1) for way in (ALONE, *queues)]


def through(queue, front, inputs, like, barrier):
    outputs, receives = [], []
    for x in inputs:
        outputs.append(torch.empty_like(like))
        receives.append(dist.irecv(outputs[-1], 1))
        queue.put(front(x))
    # torch's queue records its event later, on a thread. Behind the wait for these receives, that would deadlock.
    barrier.wait()
    for receive in receives:
        receive.wait()
    return outputs


@torch.inference_mode()
def first_half(client, options, queues, barrier, folder):
    join(0, options, folder)
    network, side = load_module(client, "network"), torch.get_device_module(options.device).Stream()
    print(f"| batch | {' | '.join([ALONE, *queues])} |\n|{'---|' * (len(queues) + 2)}")
    right = total = 0
    for size in options.batches:
        batches, rates = batches_of(client.store["images"], size), {}
        batches = batches if options.device == "cpu" else [batch.pin_memory() for batch in batches]
        # This also loads every kernel. Beside a pending receive, that would wait for good.
        expected = [network(as_input(batch, options)) for batch in batches]
        assert not torch.equal(expected[0], expected[1]), "the outputs do not depend on the images"
        for turn, way in rounds(options, queues):
            barrier.wait()
            started, inputs = time.perf_counter(), prefetched(batches, options, side)
            if way == ALONE:
                outputs = list(map(network, inputs))
            else:
                outputs = through(queues[way], network[0], inputs, expected[0], barrier)
            matches = [(output == expected[step % len(batches)]).all() for step, output in enumerate(outputs)]
            right, total = right + torch.stack(matches).sum().item(), total + options.steps
            if turn:
                rates.setdefault(way, []).append(size * options.steps / (time.perf_counter() - started))
        print(f"| {size} | {' | '.join(f'{statistics.median(each):,.0f}' for each in rates.values())} |", flush=True)
    barrier.wait()  # torch.multiprocessing's tensors would vanish with this process
    dist.destroy_process_group()
    print(f"{right} of {total} outputs equal those of one process")
    sys.exit(right != total)


@torch.inference_mode()
def second_half(client, options, queues, barrier, folder):
    join(1, options, folder)
    back = load_module(client, "network")[1]
    for _ in options.batches:
        for _, way in rounds(options, queues):
            barrier.wait()
            if way != ALONE:
                sends = [dist.isend(back(queues[way].get(timeout=300)), 0) for _ in range(options.steps)]
                barrier.wait()
                for send in sends:
                    send.wait()
    barrier.wait()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", nargs="*", metavar="IMAGE")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 128], help="the sizes to try")
    parser.add_argument("--steps", type=int, default=60, help="batches in a round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, default=224, help="of an image's side")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    options.dtype = torch.float32 if options.device == "cpu" else torch.float16
    images = read_images(options.images, options.size)
    network = resnet50().to(options.device, options.dtype, memory_format=torch.channels_last)
    with torch.no_grad():
        for _ in range(10):  # gives batch norm its statistics
            network(as_input(batches_of(images, 4)[0], options))

    with ipcmem.Daemon() as daemon, tempfile.TemporaryDirectory() as folder:
        os.environ["IPCMEM_ADDRESS"] = daemon.address  # where the drop-in looks
        client, context = ipcmem.connect(), torch.multiprocessing.get_context("spawn")
        share_module(client, "network", network.eval())
        client.store["images"] = images
        queues = {
            "torch.multiprocessing": context.Queue(4),
            "ipcmem's drop-in": ipcmem.torch.multiprocessing.get_context("spawn").Queue(4),
            "ipcmem's queue": client.queue(maxsize=4),
        }
        shared = client, options, queues, context.Barrier(2, timeout=300), folder
        halves = [context.Process(target=half, args=shared, daemon=True) for half in (first_half, second_half)]
        for half in halves:
            half.start()
        running = {half.sentinel: half for half in halves}
        while running:
            (half := running.pop(multiprocessing.connection.wait(running)[0])).join()
            if half.exitcode:  # the other would wait for good, and ends with this process
                return half.exitcode
        return 0


if __name__ == "__main__":
    sys.exit(main())
