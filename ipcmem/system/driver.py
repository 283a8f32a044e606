"""The CUDA driver, loaded at first use, and GPUs by UUID."""

import contextlib
import ctypes
import functools
import importlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from ipcmem.errors import CudaUnavailable, PoolExhausted
from ipcmem.system import forking, linux

USE_SPAWN = (
    "this process was forked after CUDA began, so it cannot use the GPU: "
    'start it with multiprocessing.get_context("spawn")'
)
LEGACY_STREAM = 1
PER_THREAD_STREAM = 2  # the last of the handles that name a default stream
NOT_READY = 600

# The attributes that ipcmem relies on, and what cannot be done without each.
CAPABILITIES = {
    "UNIFIED_ADDRESSING": "order GPU work between processes",
    "CAN_USE_64_BIT_STREAM_MEM_OPS": "order GPU work between processes",
    "HOST_REGISTER_SUPPORTED": "order GPU work between processes",
    "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": "share device memory",
    "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED": "share device memory",
    "MEMORY_POOLS_SUPPORTED": 'use the "mempool" backing, or download a strided array',
    "READ_ONLY_HOST_REGISTER_SUPPORTED": "keep kernels from writing to a read-only pinned buffer",
}
FOR_FENCES = "UNIFIED_ADDRESSING", "CAN_USE_64_BIT_STREAM_MEM_OPS", "HOST_REGISTER_SUPPORTED"
_OUT_OF_MEMORY = 2
_OLDEST_DRIVER = 12050


class CudaError(CudaUnavailable):
    """A driver call failed."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


def api() -> Any:
    """`cuda.bindings.driver`, initialized."""
    if forking.is_cuda_lost():
        raise CudaUnavailable(USE_SPAWN)
    return _initialized()


@functools.cache
def _initialized() -> Any:
    try:
        from cuda.bindings import driver

        (result,) = driver.cuInit(0)
    except (ImportError, RuntimeError, OSError) as error:
        raise CudaUnavailable(f"CUDA is unavailable: the NVIDIA driver did not load ({error})") from None
    if result.name == "CUDA_ERROR_NOT_INITIALIZED":
        raise CudaUnavailable(USE_SPAWN)
    if result:
        raise CudaUnavailable(f"CUDA is unavailable: cuInit failed with {result.name}")
    return driver


def core() -> Any:
    """`cuda.core`, which only the "mempool" backing and the calls that return its objects need."""
    try:
        return importlib.import_module("cuda.core")
    except ImportError as error:
        raise CudaUnavailable(
            f"cuda.core cannot be imported ({error}). cuda-python brings it from 13.4 on; "
            'beside an older one, run `pip install "cuda-core==1.2.*"`'
        ) from None


def mismatch(bindings: int, driver: int) -> str | None:
    """Why bindings and a driver of these CUDA versions cannot work together, if they cannot."""
    found = f"the NVIDIA driver is for CUDA {driver // 1000}.{driver % 1000 // 10}"
    if driver < _OLDEST_DRIVER:
        return f"{found}, and fences need 12.5: upgrade it"
    if bindings // 1000 > driver // 1000:
        advice = f'upgrade it, or run `pip install "cuda-python=={driver // 1000}.*"`'
        return f"cuda-python is for CUDA {bindings // 1000}, but {found}: {advice}"
    return None


def versions() -> tuple[int, int]:
    """The CUDA versions of the bindings and of the driver, which is 0 if there is none. It does not start CUDA."""
    from cuda.bindings import driver

    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))  # not through bindings that may not fit
    return driver.CUDA_VERSION, version.value


def call(function: str, *args: object) -> Any:
    """Calls the driver, checks the result, and returns the value that came with it."""
    found = getattr(api(), function)
    try:
        result, *values = found(*args)
    except RuntimeError as missing:  # from the driver
        raise CudaUnavailable(f"{missing}: {mismatch(*versions()) or 'run `ipcmem doctor`'}") from None
    if result == _OUT_OF_MEMORY:
        raise PoolExhausted(f"the GPU driver is out of memory ({function})")
    if result:  # a variable that held the error would make a cycle, and keep the callers' buffers until a collection
        raise CudaError(f"{function} failed with {result.name}", int(result))
    return values[0] if values else None


def attribute(name: str, ordinal: int) -> int:
    return int(call("cuDeviceGetAttribute", getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), ordinal))


def require(ordinal: int, *capabilities: str) -> None:
    for name in capabilities:
        if not attribute(name, ordinal):
            raise CudaUnavailable(f"cuda:{ordinal} cannot {CAPABILITIES[name]}: its driver reports {name} as 0")


@functools.cache
def primary_context(ordinal: int) -> Any:
    """The context that torch, CuPy, JAX and cuda.core all use. It is retained for good."""
    return call("cuDevicePrimaryCtxRetain", ordinal)


@contextlib.contextmanager
def context(ordinal: int) -> Iterator[None]:
    """Runs driver calls on a GPU, leaving the thread's own context and any graph capture undisturbed."""
    mode = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        call("cuCtxPushCurrent", primary_context(ordinal))
        try:
            yield
        finally:
            api().cuCtxPopCurrent()
    finally:
        api().cuThreadExchangeStreamCaptureMode(mode)


def new_stream(ordinal: int) -> int:
    """A stream that does not wait for the default one."""
    with context(ordinal):
        return int(call("cuStreamCreate", api().CUstream_flags.CU_STREAM_NON_BLOCKING))


def gpu_of_stream(handle: int) -> int:
    """The driver takes a handle for an address, and would crash on a number that is none."""
    refusal = f"stream must be a CUDA stream of this process, and {handle:#x} is no such handle"
    if not linux.is_readable(handle):
        raise ValueError(refusal)
    with context(current_device()):
        result, found = api().cuStreamGetCtx(handle)
        if result:
            raise ValueError(f"{refusal} ({result.name})")
        call("cuCtxPushCurrent", found)
        try:
            return int(call("cuCtxGetDevice"))
        finally:
            api().cuCtxPopCurrent()


def compile_ptx(ordinal: int, code: bytes) -> bytes:
    with context(ordinal):
        linker = call("cuLinkCreate", 0, [], [])
        try:
            call("cuLinkAddData", linker, api().CUjitInputType.CU_JIT_INPUT_PTX, code, len(code), b"ipcmem", 0, [], [])
            result, image, size = api().cuLinkComplete(linker)
            if result:
                raise CudaError(f"cuLinkComplete failed with {result.name}", int(result))
            return ctypes.string_at(int(image), size)
        finally:
            call("cuLinkDestroy", linker)


def current_device() -> int:
    """The GPU of this thread's context, else one that the process uses already, else the first."""
    if int(call("cuCtxGetCurrent")):
        return int(call("cuCtxGetDevice"))
    ordinals = range(call("cuDeviceGetCount"))
    return next((n for n in ordinals if api().cuDevicePrimaryCtxGetState(n)[2]), 0)


@functools.cache
def devices() -> list[str]:
    """The UUIDs of the GPUs that this process sees, in its own order. Starts CUDA, but makes no context."""
    ordinals = range(call("cuDeviceGetCount"))
    # Under MIG, CUDA 12's older function names the whole GPU and not the instance.
    function = "cuDeviceGetUuid" if api().CUDA_VERSION >= 13000 else "cuDeviceGetUuid_v2"
    return [f"GPU-{UUID(bytes=bytes(call(function, n).bytes))}" for n in ordinals]


@functools.cache
def peers_of(ordinal: int) -> list[int]:
    """The other GPUs of this process that can reach that one's memory."""
    return [n for n in range(len(devices())) if n != ordinal and call("cuDeviceCanAccessPeer", n, ordinal)]


def ordinal_of(device: str) -> int:
    try:
        seen, cause = devices(), "it sees " + ", ".join(devices())
    except CudaUnavailable as error:
        seen, cause = [], str(error)
    if device not in seen:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        setting = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
        raise CudaUnavailable(f"process {os.getpid()} cannot reach {device}{setting}: {cause}")
    return seen.index(device)


def devices_untouched() -> list[str]:
    """As `devices`, but leaves CUDA unstarted if it is, so that this process can still fork GPU workers."""
    if _initialized.cache_info().currsize and not forking.is_cuda_lost():
        return devices()
    return _devices_under(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))


_LIST_DEVICES = """
import ctypes, sys
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError as error:
    sys.exit(f"the NVIDIA driver did not load ({error})")
count, name, uuid = ctypes.c_int(), ctypes.c_char_p(), ctypes.create_string_buffer(16)
if result := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
    cuda.cuGetErrorName(result, ctypes.byref(name))
    sys.exit(f"cuInit failed with {name.value.decode() if name.value else result}")
for ordinal in range(count.value):
    cuda.cuDeviceGetUuid_v2(uuid, ordinal)
    print(uuid.raw.hex())
"""


@functools.cache
def _devices_under(*_environment: str | None) -> list[str]:
    if forking.cuda_began():
        return devices()
    command = [sys.executable, "-I", "-S", "-c", _LIST_DEVICES]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise CudaUnavailable(f"CUDA is unavailable: {done.stderr.strip()}")
    return [f"GPU-{UUID(line)}" for line in done.stdout.split()]


def parse_device(device: object) -> int | str:
    """An ordinal, or a GPU's UUID, from 0, "0", "cuda:0", "GPU-...", or a torch, CuPy or cuda.core device."""
    if isinstance(device, str):
        text = device.removeprefix("cuda:")
        if text.isascii() and text.isdigit():
            return int(text)
        if device == "cuda":
            return 0
        with contextlib.suppress(ValueError):
            return f"GPU-{UUID(text.removeprefix('GPU-').removeprefix('MIG-'))}"
    elif getattr(device, "type", None) == "cuda":
        return parse_device(str(device))
    else:
        ordinal = getattr(device, "device_id", getattr(device, "id", device))
        if hasattr(ordinal, "__index__") and not isinstance(ordinal, bool) and ordinal.__index__() >= 0:
            return int(ordinal.__index__())
    raise ValueError(f'device {device!r} does not name a GPU: write it like 0, "cuda:0" or "GPU-<uuid>"')


def current_if_bare(device: object) -> object:
    """A bare "cuda" means the current device, as in torch. It does not start CUDA."""
    if str(device) != "cuda":
        return device
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        return sys.modules["torch.cuda"].current_device()
    return current_device() if forking.cuda_began() and not forking.is_cuda_lost() else 0


def uuid_of(device: object) -> str:
    """The UUID of a GPU that is named as this process sees it."""
    named = parse_device(device)
    if isinstance(named, str):
        return named
    seen = devices_untouched()
    if named >= len(seen):
        raise CudaUnavailable(f"there is no cuda:{named}: this process sees {len(seen)} GPU(s)")
    return seen[named]
