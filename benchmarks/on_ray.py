"""ipcmem.ray beside Ray's own ways, on two nodes of one machine. Each benchmark has a network namespace to itself."""

import dataclasses
import functools
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from harness import Row, interleave

import ipcmem
from ipcmem.settings.sizes import GiB, KiB, MiB

sys.path.append(str(Path(__file__).parent.parent / "client"))
import two_nodes

OBJECT_STORE = 4 * GiB  # so that Ray's own ways never spill


class Stage:
    """Each way has actors of its own: once an actor has used a transport, Ray pickles its other tensors more slowly."""

    def build(self, size, count=1, device="cpu", kind="tensor"):
        import torch

        arrays = [torch.ones(size // 4, device=device) for _ in range(count)]
        if kind == "pooled":
            arrays = [ipcmem.connect().pool(device.replace("cpu", "host")).copy_from(each).torch() for each in arrays]
        self.arrays = dict(enumerate(arrays))

    def make(self, number):
        self.arrays[len(self.arrays) - 1][-1] = number
        os.environ["NUMBER"] = str(number)  # for the floor
        return self.arrays

    def put(self, number):
        import ray

        return [ray.put(self.make(number))]

    def check(self, arrays, number):
        assert arrays[0][0] == 1 and arrays[len(arrays) - 1][-1] == number

    def get(self, references, number):
        import ray

        self.check(ray.get(references[0]), number)

    def publish(self, number):
        from ipcmem.ray import broadcast

        broadcast("model", self.make(number))

    def load(self, references, number):
        """It reads every byte, so that all its pages count."""
        import ray

        self.arrays = None
        self.arrays = ray.get(references[0]) if references else ipcmem.connect().store["model"]
        self.check(self.arrays, number)
        assert all(array.min() >= 1 for array in self.arrays.values())


def stage(node, transport=None, **options):
    import ray

    options |= {"num_cpus": 0, "resources": {node: 1}, "enable_tensor_transport": bool(transport)}
    return ray.remote(**options)(Stage).remote()


def timed(step, repeats, pause=0.02):
    """The median in milliseconds. The pause lets Ray free the last result, which every way does in the background."""
    times = []
    for number in range(2, repeats + 2):
        started = time.perf_counter()
        step(number)
        times.append(time.perf_counter() - started)
        time.sleep(pause)
    return sorted(times)[len(times) // 2] * 1e3


def way(build, transport=None, to="a", put=False, repeats=9, pause=0.02, **options):
    """From the driver's call of the sender until the receiver has checked what it got."""
    import ray

    sender, receiver = stage("a", transport, **options), stage(to, transport, **options)
    ray.get(sender.build.remote(*build))
    make = sender.put if put else sender.make.options(tensor_transport=transport)
    check = receiver.get if put else receiver.check

    def step(number, actors=(sender, receiver)):
        ray.get(check.remote(make.remote(number), number))

    return functools.partial(timed, step, repeats, pause)


def faster(path, ours, peer, theirs, at_least=None):
    return Row(path, ours, peer, theirs, "ms", theirs / ours, at_least=at_least)


def host():
    size = 64 * MiB
    found = interleave(
        ours=way([size], "ipcmem"),
        pooled=way([size, 1, "cpu", "pooled"], "ipcmem"),
        tensor=way([size]),
    )
    path = "64 MiB CPU tensor on one node"
    yield faster(path, found["ours"], "object store", found["tensor"])
    yield faster(f"{path}, from a pool", found["pooled"], "object store", found["tensor"], 1)


def register_floor():
    """What Ray itself takes: the receiver gets tensors that it has had all along, with the number written in."""
    import torch
    from ray.experimental import TensorTransportMetadata, register_tensor_transport
    from ray.experimental.rdt.cuda_ipc_transport import CudaIpcTransport

    class Floor(CudaIpcTransport):
        tensors = None

        def extract_tensor_transport_metadata(self, obj_id, rdt_object):
            return TensorTransportMetadata([int(os.environ["NUMBER"])] * len(rdt_object), "cuda")

        def recv_multiple_tensors(self, obj_id, metadata, communicator):
            self.tensors = self.tensors or [torch.ones(1, device="cuda") for _ in metadata.tensor_meta]
            self.tensors[-1].fill_(metadata.tensor_meta[0])
            return self.tensors

    register_tensor_transport("floor", ["cuda"], Floor, torch.Tensor)


def device():
    build, gpu = [64 * KiB, 200, "cuda"], {"num_gpus": 0.1}
    register_floor()
    found = interleave(
        **{name: way(build, name, **gpu) for name in ("ipcmem", "cuda_ipc", "floor")}, store=way(build, **gpu)
    )
    path = "dict of 200 CUDA tensors of 64 KiB on one GPU"
    yield faster(path, found["ipcmem"], "cuda_ipc", found["cuda_ipc"], 1)
    yield faster(path, found["ipcmem"], "object store", found["store"])
    yield faster(f"{path}: a transport that moves nothing", found["floor"], "cuda_ipc", found["cuda_ipc"])


def nodes():
    options = {"to": "b", "repeats": 1, "pause": 0.5}
    ours, theirs = interleave(ours=way([GiB], "ipcmem", **options), theirs=way([GiB], put=True, **options)).values()
    yield Row("1 GiB CPU tensor to another node", ours, "ray.put and ray.get", theirs, "ms", ours / theirs)


def resident():
    """All the private and shared memory of the machine, and the pages of its object stores that hold no object."""
    import ray

    time.sleep(3)
    figures = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    in_objects = 2 * OBJECT_STORE - ray.available_resources()["object_store_memory"]
    return (int(figures["AnonPages:"]) + int(figures["Shmem:"])) * KiB, shutil.disk_usage("/dev/shm").used - in_objects


def broadcast():
    import ray

    def team():
        trainer, workers = stage("a"), [stage(node) for node in "aaaabbbb"]
        ray.get([trainer.build.remote(4 * MiB, 256), *(worker.build.remote(4) for worker in workers)])
        return trainer, workers

    def update(trainer, workers, send, number):
        references = ray.get(getattr(trainer, send).remote(number))
        ray.get([worker.load.remote(references, number) for worker in workers])

    steps, copies = {send: functools.partial(update, *team(), send) for send in ("publish", "put")}, {}
    ipcmem.ray.broadcast("model", None)  # which starts ipcmem's processes, as Ray's own have started
    _, vacant_at_first = resident()
    for send, step in steps.items():
        total, vacant = resident()
        step(1)
        total_after, vacant_after = resident()
        in_use = total_after - vacant_after - (total - vacant)
        copies[send] = (in_use + vacant_after - vacant_at_first) / 2 / GiB
    path, (ours, theirs) = "1 GiB model to 4 workers on each of 2 nodes", copies.values()
    yield Row(f"{path}: a node's growth in memory", ours, "ray.put", theirs, "copies", ours / theirs)
    found = interleave(5, **{send: functools.partial(timed, step, 1, 0.5) for send, step in steps.items()})
    yield faster(f"{path}: an update", found["publish"], "ray.put and ray.get", found["put"])


def isolated(name):
    def benchmark(_client):
        with tempfile.NamedTemporaryFile() as rows:
            two_nodes.run_isolated([sys.executable, __file__, name, rows.name], check=True, stdout=sys.stderr)
            return [Row(**row) for row in json.load(rows)]

    return benchmark


def main(name, path):
    os.environ["RAY_ENABLE_ZERO_COPY_TORCH_TENSORS"] = "1"  # Ray at its best; its tensors are then read-only
    import ray

    import ipcmem.ray

    with two_nodes.Nodes(OBJECT_STORE, gpus=int(name == "device")):
        ray.init(logging_level="warning")
        ipcmem.ray.register()
        Path(path).write_text(json.dumps([dataclasses.asdict(row) for row in globals()[name]()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
