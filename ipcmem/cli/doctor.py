"""`ipcmem doctor`: tries everything that ipcmem needs, and says how to fix what fails."""

import os
import pickle
import platform
import resource
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import ipcmem
from ipcmem import protocol
from ipcmem.backing import headroom
from ipcmem.cli.operate import observe
from ipcmem.client.transport.dialing import NoDaemon
from ipcmem.settings.address import Address
from ipcmem.settings.checks import BACKINGS
from ipcmem.settings.sizes import MiB, format_size
from ipcmem.system import driver, linux

_READ_BACK = "import pickle, sys; sys.stdout.buffer.write(pickle.load(sys.stdin.buffer).copy_to_host().tobytes())"


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def _kernel() -> Finding:
    try:
        os.close(linux.pidfd_open(os.getpid()))
        os.close(linux.sealed_memfd("ipcmem-doctor", 0))
    except OSError as error:
        return Finding("FAIL", "kernel", f"{error}: use Linux 5.4 or later, and let a container call pidfd_open")
    return Finding("ok", "kernel", f"Linux {platform.release()} has pidfds and memfds")


def _driver() -> Finding:
    try:
        bindings, version = driver.versions()
        if version and (why := driver.mismatch(bindings, version)):
            return Finding("FAIL", "driver", why)
        gpus = driver.devices()
    except ImportError as error:
        return Finding("FAIL", "driver", f"cuda-python cannot be imported ({error}): install it again")
    except ipcmem.CudaUnavailable as error:
        advice = "For GPU memory, install the NVIDIA driver, give a container --gpus, and check CUDA_VISIBLE_DEVICES"
        return Finding("note", "driver", f"{error}. Host memory works without it. {advice}")
    text = f"CUDA {version // 1000}.{version % 1000 // 10}, {len(gpus)} GPU(s), bindings for CUDA {bindings // 1000}"
    return Finding("ok", "driver", text)


def _capabilities() -> Iterator[Finding]:
    for gpu in range(len(driver.devices())):
        subject, missing = f"cuda:{gpu}", [name for name in driver.CAPABILITIES if not driver.attribute(name, gpu)]
        for name in missing:
            text = f"its driver reports {name} as 0, so ipcmem cannot {driver.CAPABILITIES[name]}"
            yield Finding("FAIL" if name in driver.FOR_FENCES else "note", subject, text)
        if not missing:
            yield Finding("ok", subject, "its driver has every capability that ipcmem uses")
        if driver.attribute("MPS_ENABLED", gpu):
            yield Finding(
                "note", subject, "MPS is on, so a killed worker's blocks stay out of use until their segment goes"
            )


def _share(client: "ipcmem.Client", kind: Any, backing: str) -> Finding:
    subject, data = f"{kind}/{backing}", os.urandom(MiB)
    advice = "Use the default backing" if backing == "mempool" else "See the driver and memory lines"
    try:
        if backing == "mempool":
            driver.core()
    except ipcmem.CudaUnavailable as error:
        return Finding("note", subject, f"{error}. The default backing works without it")
    try:
        pool = client.register_pool(subject, kind=kind, backing=backing, capacity=8 * MiB)
        ticket = pickle.dumps(client.share(pool.copy_from(data)))
        done = subprocess.run([sys.executable, "-c", _READ_BACK], input=ticket, capture_output=True, timeout=120)
    except (ipcmem.IpcMemError, subprocess.TimeoutExpired) as error:
        return Finding("FAIL", subject, f"{error}. {advice}")
    if done.stdout != data:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Finding(
            "FAIL", subject, f"another process could not read a buffer ({said or done.returncode}). {advice}"
        )
    return Finding("ok", subject, "another process read a buffer, and every byte was right")


def _backings(with_gpu: bool) -> Iterator[Finding]:
    try:
        with ipcmem.Daemon() as daemon:
            for kind in ("host", "pinned", "device") if with_gpu else ("host",):
                yield from (_share(ipcmem.connect(daemon.address), kind, backing) for backing in BACKINGS[kind])
    except (ipcmem.IpcMemError, OSError) as error:
        yield Finding("FAIL", "backings", f"{error}. Check that $TMPDIR is writable, and the limits below")


def _limits() -> Iterator[Finding]:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= files < 4096:
        yield Finding("note", "files", f"{files} descriptors serve about {files // 4} clients: raise `ulimit -Hn`")
    else:
        yield Finding("ok", "files", f"the daemon can open {files:,} descriptors")
    if (space := resource.getrlimit(resource.RLIMIT_AS)[0]) >= 0:
        yield Finding("note", "address space", f"{format_size(space)}, and the ledger maps 1 GiB: lift `ulimit -v`")
    room = min(left for _, left in headroom.limits())
    text = f"{format_size(max(room, 0))} of {format_size(headroom.total())} is free for host and pinned pools"
    yield (
        Finding("ok", "memory", text) if room > 256 * MiB else Finding("FAIL", "memory", f"{text}: free or allow more")
    )


def _daemon(address: str | None) -> Finding:
    try:
        with observe(address) as link:
            status = link.call(protocol.GetStatus())
    except NoDaemon as error:
        if Address.given(address):
            return Finding("FAIL", "daemon", str(error))
        return Finding("ok", "daemon", f"none yet; connect() will start one at {Address.per_user()}, which is private")
    except ipcmem.IpcMemError as error:
        advice = ". Start it with --allow-uid, in a directory that you can enter" * isinstance(error, PermissionError)
        return Finding("FAIL", "daemon", f"{error}{advice}")
    return Finding("ok", "daemon", f"pid {status.pid} at {link.address} admits this user, {status.clients} client(s)")


def _findings(address: str | None) -> Iterator[Finding]:
    yield _kernel()
    yield (gpu := _driver())
    yield from _capabilities() if gpu.verdict == "ok" else ()
    yield from _backings(gpu.verdict == "ok")
    yield from _limits()
    yield _daemon(address)


def run(address: str | None) -> int:
    Address.given(address)
    failed = False
    for finding in _findings(address):
        print(f"{finding.verdict:<5}{finding.subject:<16}{finding.text}", flush=True)
        failed |= finding.verdict == "FAIL"
    return int(failed)
