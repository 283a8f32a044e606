"""Keeps a forked child from holding its parent's GPU open.

A killed process's kernels stop only when the last of its GPU descriptors closes. If a child kept them, the
daemon would hear of the death, and reuse the memory, while those kernels still wrote to it.
"""

import os
from collections.abc import Iterable

cuda_lost = False  # this process was forked after CUDA began, so CUDA cannot work in it

_WSL_GPU = "/dev/dxg"  # WSL2's one device for all GPU work
_OPENED_BY_CUDA = ("/dev/nvidia-uvm", _WSL_GPU)


def _descriptors() -> Iterable[int]:
    try:
        return map(int, os.listdir("/proc/self/fd"))
    except OSError:  # all are in use
        return range(os.sysconf("SC_OPEN_MAX"))


def _gpu_descriptors() -> dict[int, str]:
    found = {}
    for descriptor in _descriptors():
        try:
            target = os.readlink(f"/proc/self/fd/{descriptor}")
        except OSError:
            continue  # the listing's own descriptor
        if target.startswith(("/dev/nvidia", _WSL_GPU)):
            found[descriptor] = target
    return found


def cuda_began() -> bool:
    """cuInit opens these devices. Merely loading the driver does not, and except under WSL2 nor does asking NVML."""
    return any(os.path.exists(device) and device in _gpu_descriptors().values() for device in _OPENED_BY_CUDA)


def _disown_gpu() -> None:
    global cuda_lost
    cuda_lost = cuda_lost or cuda_began()
    if not cuda_lost or not (descriptors := list(_gpu_descriptors())):
        return
    os.close(descriptors[0])  # there may be no other to spare
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(descriptors) - {null}:
        os.dup2(null, descriptor, inheritable=False)  # not closed: the driver would meet the numbers reused
    if null not in descriptors:
        os.close(null)


for _ in range(2):  # Ctrl-C would end only one of them
    os.register_at_fork(after_in_child=_disown_gpu)
