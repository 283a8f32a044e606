"""What a fork changes for the whole process: its incarnation, and its use of the GPU.

A killed process's kernels stop only when the last of its GPU descriptors closes. If a child kept them, the
daemon would hear of the death, and reuse the memory, while those kernels still wrote to it.
"""

from ipcmem.system.clib cimport private_add, pthread_atfork

import os

cdef extern from *:
    """
    static _Thread_local unsigned long long this_fork;
    """
    uint64_t this_fork

cdef uint64_t forks = 0

_WSL_GPU = "/dev/dxg"  # WSL2's one device for all GPU work
_OPENED_BY_CUDA = ("/dev/nvidia-uvm", _WSL_GPU)


def current_incarnation():
    return incarnation


def is_cuda_lost():
    return cuda_lost


def last_fork():
    """The number of this thread's latest fork."""
    return this_fork


# Inside fork(), before it splits. The number is the child's incarnation.
cdef uint64_t number_fork() noexcept nogil:
    global this_fork
    this_fork = private_add(&forks, 1) + 1
    return this_fork


cdef void become_child() noexcept nogil:
    global incarnation
    incarnation = this_fork


cdef dict gpu_descriptors():
    cdef dict found = {}
    cdef int descriptor  # formatting one of Python's would run the signal handlers
    try:
        descriptors = map(int, os.listdir("/proc/self/fd"))
    except OSError:  # all are in use
        descriptors = range(os.sysconf("SC_OPEN_MAX"))
    for descriptor in descriptors:
        try:
            target = os.readlink(f"/proc/self/fd/{descriptor}")
        except OSError:
            continue  # the listing's own descriptor
        if target.startswith(("/dev/nvidia", _WSL_GPU)):
            found[descriptor] = target
    return found


def cuda_began():
    """cuInit opens these devices. Merely loading the driver does not, and except under WSL2 nor does asking NVML."""
    return any([os.access(device, os.F_OK) and device in gpu_descriptors().values() for device in _OPENED_BY_CUDA])


def _disown_gpu():
    """Runs no Python code, so Ctrl-C cannot cut it short."""
    global cuda_lost
    cuda_lost = cuda_lost or cuda_began()
    descriptors = list(gpu_descriptors()) if cuda_lost else []
    if not descriptors:
        return
    os.close(descriptors[0])  # there may be no other to spare
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(descriptors) - {null}:
        os.dup2(null, descriptor, inheritable=False)  # not closed: the driver would meet the numbers reused
    if null not in descriptors:
        os.close(null)


pthread_atfork(NULL, NULL, become_child)
os.register_at_fork(after_in_child=_disown_gpu)
