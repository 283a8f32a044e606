"""Buffers through multiprocessing.Queue, beside torch.multiprocessing and a 100-byte message."""

import floors
import payloads
from harness import OverMultiprocessing, Row, contest
from payloads import sized

from ipcmem.sizes import KiB, MiB, format_size


class Small(payloads.Bytes100, OverMultiprocessing):
    pass


class Host(payloads.HostBuffer, OverMultiprocessing):
    pass


class TorchHost(payloads.TorchHostTensor, OverMultiprocessing):
    def open(self, side):
        import torch.multiprocessing  # noqa: F401  (teaches the queue to share tensors)

        super().open(side)


class Device(payloads.DeviceBuffer, OverMultiprocessing):
    pass


class TorchDevice(payloads.TorchDeviceTensor, OverMultiprocessing):
    pass


def host(client):
    sizes = 4 * KiB, MiB, 64 * MiB
    ways = {size: sized(Host(), size, client.pool("host")) for size in sizes}
    hop, _ = contest({**ways, "small": Small(), "torch": sized(TorchHost(), MiB)})
    for size in sizes:
        path = f"host {format_size(size)}, multiprocessing.Queue, hop"
        yield Row(path, hop[size], "100 bytes", hop["small"], "us", hop[size] / hop["small"], at_most=1.6)
    path = "host 1 MiB, multiprocessing.Queue, hop"
    yield Row(path, hop[MiB], "torch.multiprocessing", hop["torch"], "us", hop["torch"] / hop[MiB], at_least=20)


def device(client):
    ways = {"floor": floors.Announced(client)}
    for size in (MiB, 64 * MiB):
        ways["ours", size] = sized(Device(), size, client.pool("cuda:0"))
        ways["torch", size] = sized(TorchDevice(), size)
    hop, rate = contest(ways)
    for size in (MiB, 64 * MiB):
        path, peer = f"device {format_size(size)}, multiprocessing.Queue", "torch.multiprocessing"
        ours, torch = ("ours", size), ("torch", size)
        yield Row(f"{path}, hop", hop[ours], peer, hop[torch], "us", hop[torch] / hop[ours], at_least=5)
        yield Row(f"{path}, streaming", rate[ours], peer, rate[torch], "/s", rate[ours] / rate[torch], at_least=5)
    ours, floor = hop["ours", MiB], hop["floor"]
    yield Row("device 1 MiB, multiprocessing.Queue, hop", ours, "floor", floor, "us", ours / floor)
