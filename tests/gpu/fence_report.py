"""What a GPU test that fails, or runs out of time, was waiting for."""

import os
import struct

from ipcmem import IpcMemError
from ipcmem.client.gpu import own_streams
from ipcmem.client.gpu.contexts import active_devices, is_capturing
from ipcmem.client.gpu.streams import query_stream
from ipcmem.client.references.base_session import sessions
from ipcmem.interop import torch_streams
from ipcmem.protocol import COUNTER_BYTES
from ipcmem.system import driver

_COUNTERS = 4096  # the daemon hands out the lowest


def _counters(session):
    """Of every process."""
    data, own = os.pread(session.link.ledger_fd, _COUNTERS * COUNTER_BYTES, 0), {f.index: f for f in session.fencers}
    for index in range(_COUNTERS):
        reached, promised, failed = struct.unpack_from("3Q", data, index * COUNTER_BYTES)
        if fencer := own.get(index):
            way = "polled by the CPU" if fencer.watches else f"on stream {fencer.stream:#x}"
            figures = f"reached {reached}, issued {fencer.issued}, promised {fencer.promised}, error {fencer.error}"
            yield f"counter {index}, {way}: {figures}"
        elif promised > reached and not failed:
            yield f"counter {index}, another process's: reached {reached}, promised {promised}"


def _streams():
    streams = dict.fromkeys(torch_streams.made_current(), "the program's")
    for gpu in active_devices():
        streams |= {(gpu, own_streams.any_made(gpu)): "ipcmem's", (gpu, driver.LEGACY_STREAM): "the default one"}
    for (gpu, stream), whose in streams.items():
        result = "capturing" if is_capturing(gpu, stream) else query_stream(gpu, stream)
        state = {0: "idle", driver.NOT_READY: "busy"}.get(result, result)
        yield f"stream {stream:#x} of cuda:{gpu}, {whose}: {state}"


def describe():
    try:
        alive = [session for session in sessions.values() if not session.dead]
        return "\n".join([*(line for session in alive for line in _counters(session)), *_streams()])
    except (IpcMemError, OSError) as error:
        return f"unknown: {error}"
