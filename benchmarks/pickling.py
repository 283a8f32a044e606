"""Host arrays through multiprocessing.Queue and the drop-in, beside torch.multiprocessing and a 100-byte message."""

import os

import payloads
from harness import KiB, MiB, OverMultiprocessing, Row, contest, format_size
from payloads import sized


class Small(payloads.Bytes100, OverMultiprocessing):
    pass


class Host(payloads.HostBuffer, OverMultiprocessing):
    pass


class TorchHost(payloads.TorchHostTensor, OverMultiprocessing):
    def open(self, side):
        import torch.multiprocessing  # noqa: F401  (teaches the queue to share tensors)

        super().open(side)


class OverTheDropIn(OverMultiprocessing):
    def __init__(self, client):
        import ipcmem.torch.multiprocessing

        os.environ["IPCMEM_ADDRESS"] = client.address
        self.queues = [ipcmem.torch.multiprocessing.get_context("spawn").Queue() for _ in range(2)]


class DropInHost(payloads.TorchHostTensor, OverTheDropIn):
    pass


def host(client):
    sizes, peer = (4 * KiB, MiB, 64 * MiB), "torch.multiprocessing"
    ways = {size: sized(Host(), size, client.pool("host")) for size in sizes}
    others = {"small": Small(), "torch": sized(TorchHost(), MiB), "drop-in": sized(DropInHost(client), MiB)}
    hop, _ = contest(ways | others)
    for size in sizes:
        path = f"host {format_size(size)}, multiprocessing.Queue, hop"
        yield Row(path, hop[size], "100 bytes", hop["small"], "us", hop[size] / hop["small"], at_most=1.6)
    path = "host 1 MiB, multiprocessing.Queue, hop"
    yield Row(path, hop[MiB], peer, hop["torch"], "us", hop["torch"] / hop[MiB], at_least=20)
    path = "CPU tensor 1 MiB, the drop-in, hop"
    yield Row(path, hop["drop-in"], peer, hop["torch"], "us", hop["torch"] / hop["drop-in"], at_least=10)
