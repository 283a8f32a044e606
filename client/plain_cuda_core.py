"""A program that knows only cuda.core reads a buffer from a "mempool" pool. Needs a GPU.

python client/plain_cuda_core.py
"""

import ctypes
import pickle
import subprocess
import sys


def read(kind, fd, uuid, descriptor, offset, nbytes):
    """The importer. It never imports ipcmem."""
    from cuda.core import (
        Buffer,
        Device,
        DeviceMemoryResource,
        LegacyPinnedMemoryResource,
        PinnedMemoryResource,
    )

    device = Device(0)
    device.set_current()
    stream = device.create_stream()
    if kind == "device":
        resource = DeviceMemoryResource.from_allocation_handle(device, fd).register(uuid)
    else:
        resource = PinnedMemoryResource.from_allocation_handle(fd).register(uuid)
    assert type(resource).from_registry(uuid) is resource

    segment = Buffer.from_ipc_descriptor(resource, descriptor, stream=stream)
    ours = Buffer.from_handle(int(segment.handle) + offset, nbytes, owner=segment)
    on_host = LegacyPinnedMemoryResource().allocate(nbytes)
    ours.copy_to(on_host, stream=stream)
    stream.sync()
    return ctypes.string_at(int(on_host.handle), nbytes)


def main():
    import ipcmem

    with ipcmem.Daemon() as daemon:
        pool = ipcmem.connect(daemon.address).register_pool("shared", capacity="64MiB", backing="mempool")
        # The handle keeps the buffer alive, so hold it for as long as the importer reads.
        with pool.copy_from(b"hello from the daemon's pool").allocation_handle() as handle:
            facts = (
                pool.kind,
                handle.fd,
                handle.pool_uuid,
                handle.ipc_descriptor,
                handle.offset,
                handle.nbytes,
            )
            command = [sys.executable, __file__, "--read"]
            subprocess.run(command, input=pickle.dumps(facts), pass_fds=[handle.fd], check=True)
    print()


if __name__ == "__main__":
    if sys.argv[1:] == ["--read"]:
        sys.stdout.buffer.write(read(*pickle.load(sys.stdin.buffer)))
    else:
        main()
