"""Every way to hand a GPU array over, in one contest, so that each has one figure."""

import payloads
from harness import GiB, KiB, MiB, OverMultiprocessing, Row, contest, format_size
from payloads import sized
from pickling import OverTheDropIn
from queues import OverQueues

PEER = "torch.multiprocessing"


class Pooled(payloads.DeviceBuffer, OverQueues):
    pass


class PooledInAPickle(payloads.DeviceBuffer, OverMultiprocessing):
    pass


class Tensor(payloads.TorchDeviceTensor, OverQueues):
    pass


class DropIn(payloads.TorchDeviceTensor, OverTheDropIn):
    pass


class Torchs(payloads.TorchDeviceTensor, OverMultiprocessing):
    pass


class Dict(payloads.TorchDeviceDict, OverQueues):
    pass


class TorchsDict(payloads.TorchDeviceDict, OverMultiprocessing):
    pass


def _ways(client):
    import floors  # which needs this checkout's internals

    ways = {"floor": floors.Bare(client), "announced": floors.Announced(client)}
    ways |= {"dict": sized(Dict(client), 64 * KiB), "torch's dict": sized(TorchsDict(), 64 * KiB)}
    for size in (MiB, 64 * MiB):
        ways["pooled", size] = sized(Pooled(client), size, client.pool("cuda:0"))
        ways["pickled", size] = sized(PooledInAPickle(), size, client.pool("cuda:0"))
    for size in (MiB, 64 * MiB, 2 * GiB):
        for name, way in (("queue", Tensor(client)), ("drop-in", DropIn(client)), ("torch", Torchs())):
            way.streams = size == MiB
            ways[name, size] = sized(way, size)
    return ways


def hops(client):
    hop, rate = contest(_ways(client))

    def faster(path, ours, theirs, at_least=None):
        return Row(f"{path}, hop", hop[ours], PEER, hop[theirs], "us", hop[theirs] / hop[ours], at_least)

    def beside(path, ours, peer, theirs, at_most=None):
        return Row(f"{path}, hop", hop[ours], peer, hop[theirs], "us", hop[ours] / hop[theirs], at_most=at_most)

    def streaming(path, way, at_least=None):
        ours, theirs = rate[way, MiB], rate["torch", MiB]
        return Row(f"{path}, streaming", ours, PEER, theirs, "/s", ours / theirs, at_least)

    for way, channel in (("pooled", "ipcmem queue"), ("pickled", "multiprocessing.Queue")):
        for size in (MiB, 64 * MiB):
            yield faster(f"device {format_size(size)}, {channel}", (way, size), ("torch", size))
        yield streaming(f"device 1 MiB, {channel}", way)
    yield beside("device 1 MiB, ipcmem queue", ("pooled", MiB), "floor", "floor", 1.25)
    yield beside("device 1 MiB, multiprocessing.Queue", ("pickled", MiB), "floor", "announced")
    for way, channel, targets in (
        ("queue", "ipcmem queue", (3, 2.3, None)),
        ("drop-in", "the drop-in", (2.5, None, None)),
    ):
        for size, least in zip((MiB, 64 * MiB, 2 * GiB), targets, strict=True):
            yield faster(f"CUDA tensor {format_size(size)}, {channel}", (way, size), ("torch", size), least)
        yield streaming(f"CUDA tensor 1 MiB, {channel}", way, 6 if way == "queue" else None)
    yield beside("CUDA tensor 1 MiB, ipcmem queue", ("queue", MiB), "pooled", ("pooled", MiB), 1.4)
    yield beside("CUDA tensor 1 MiB, the drop-in", ("drop-in", MiB), "ipcmem queue", ("queue", MiB), 1.2)
    yield faster("dict of 200 CUDA tensors of 64 KiB, ipcmem queue", "dict", "torch's dict", 5)
