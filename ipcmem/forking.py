"""Keeps a forked child from holding its parent's GPU open.

A killed process's kernels stop only when the last of its GPU descriptors closes. If a child kept them, the
daemon would hear of the death, and reuse the memory, while those kernels still wrote to it.
"""

import os

cuda_lost = False  # this process was forked after CUDA began, so CUDA cannot work in it


def _gpu_descriptors() -> dict[int, str]:
    found = {}
    for name in os.listdir("/proc/self/fd"):
        try:
            target = os.readlink(f"/proc/self/fd/{name}")
        except OSError:
            continue  # the listing's own descriptor
        if target.startswith("/dev/nvidia"):
            found[int(name)] = target
    return found


def cuda_began() -> bool:
    """cuInit opens this device. Merely loading the driver, or asking NVML, does not."""
    return os.path.exists("/dev/nvidia-uvm") and "/dev/nvidia-uvm" in _gpu_descriptors().values()


def _disown_gpu() -> None:
    global cuda_lost
    if not cuda_began():
        return
    cuda_lost = True
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in _gpu_descriptors():
        os.dup2(null, descriptor, inheritable=False)  # not closed: the driver would meet the numbers reused
    os.close(null)


os.register_at_fork(after_in_child=_disown_gpu)
