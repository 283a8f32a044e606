"""Slow and faulty kernels. None runs for more than a few seconds."""

import contextlib
import functools
import re
import sys

import numpy as np

from ipcmem.system import driver

SOURCE = r"""
__device__ unsigned long long now() {
    unsigned long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
__device__ void pause(unsigned long long nanoseconds) {
    for (unsigned long long start = now(); now() - start < nanoseconds;) __nanosleep(1000);
}
extern "C" __global__ void fill_late(unsigned char *bytes, size_t size, int value, unsigned long long wait) {
    pause(wait);
    for (size_t i = threadIdx.x; i < size; i += blockDim.x) bytes[i] = value;
}
extern "C" __global__ void copy_late(char *to, const char *from, size_t size, unsigned long long wait) {
    pause(wait);
    for (size_t i = threadIdx.x; i < size; i += blockDim.x) to[i] = from[i];
}
extern "C" __global__ void scribble(volatile unsigned char *bytes, size_t size, int value, unsigned long long wait) {
    for (unsigned long long start = now(); now() - start < wait;)
        for (size_t i = threadIdx.x; i < size; i += blockDim.x) bytes[i] = value;
}
extern "C" __global__ void idle(unsigned long long wait) { pause(wait); }
extern "C" __global__ void await_word(volatile int *words, unsigned long long wait) {
    for (unsigned long long start = now(); !words[0] && now() - start < wait;) __nanosleep(1000);
    words[1] = words[0];
}
extern "C" __global__ void fault_late(unsigned long long wait) {
    pause(wait);
    __trap();
}
"""


@functools.cache
def _kernels():
    from cuda.core import Device, Program, ProgramOptions

    Device(0).set_current()
    code = Program(SOURCE, code_type="c++", options=ProgramOptions(arch=f"sm_{Device(0).arch}")).compile("cubin")
    kernels = {name: code.get_kernel(name) for name in re.findall(r"__global__ void (\w+)", SOURCE)}
    for kernel in kernels.values():
        # Loading a kernel at its first launch could wait for a running one.
        driver.call("cuFuncLoad", driver.call("cuKernelGetFunction", kernel.handle))
    return kernels


def side_stream():
    from cuda.core import Device

    _kernels()
    Device(0).set_current()
    return Device(0).create_stream()


def _launch(name, stream, *arguments, seconds):
    from cuda.core import LaunchConfig, launch

    assert seconds <= 5
    stream = stream or side_stream()
    launch(stream, LaunchConfig(grid=1, block=256), _kernels()[name], *arguments, np.uint64(seconds * 1e9))
    return stream


def fill_late(buffer, value, seconds, stream=None):
    return _launch("fill_late", stream, buffer.cuda_core(), np.uint64(buffer.nbytes), np.int32(value), seconds=seconds)


def copy_late(target, source, seconds, stream=None):
    return _launch(
        "copy_late", stream, target.cuda_core(), source.cuda_core(), np.uint64(source.nbytes), seconds=seconds
    )


def scribble(buffer, value, seconds):
    return _launch("scribble", None, buffer.cuda_core(), np.uint64(buffer.nbytes), np.int32(value), seconds=seconds)


def fault_late(seconds):
    return _launch("fault_late", None, seconds=seconds)


def is_busy(stream):
    return driver.api().cuStreamQuery(stream.handle)[0].name == "CUDA_ERROR_NOT_READY"


def wrap(handle):
    from cuda.core import Stream

    _kernels()
    return Stream.from_handle(handle or driver.LEGACY_STREAM)


def sleep(seconds):
    """On torch's current stream.

    torch's own `_sleep` counts on a clock that starts again at any process's illegal memory access. It then runs on
    for as long as that clock had been running.
    """
    _launch("idle", wrap(sys.modules["torch"].cuda.current_stream().cuda_stream), seconds=seconds)


class PendingReceive:
    """Stands in for a collective: a kernel on a stream of its own, which ends only once later work has run."""

    def __init__(self):
        import torch

        self._words, self._stream = torch.ones(2, dtype=torch.int32, device="cuda"), side_stream()
        self._words[:1].fill_(0)

    @contextlib.contextmanager
    def __call__(self):
        """The block must not wait for it, nor make later work on the default stream wait."""
        torch = sys.modules["torch"]
        self._words.fill_(0)
        torch.cuda.synchronize()
        _launch("await_word", self._stream, np.uint64(self._words.data_ptr()), seconds=5)
        try:
            yield
        finally:
            self._words[:1].fill_(1)
            torch.cuda.synchronize()
        assert self._words.tolist() == [1, 1], "later work waited for the pending receive, which would deadlock"
