"""Puts an object into the store of every node."""

import time

import ray

from ipcmem.client import Pool
from ipcmem.client.client import session_of_client
from ipcmem.client.memory.pool import chosen_pool, memory_limit, message_pool, pool_by_id
from ipcmem.client.objects import crossing
from ipcmem.client.objects.contents import Contents, read_message
from ipcmem.client.objects.parcel import Parcel, write_message
from ipcmem.client.session.session import Session, pickling_for_another_daemon
from ipcmem.client.transport.limits import deadline
from ipcmem.interop.libraries import is_instance
from ipcmem.ray._actors import Call, this_node
from ipcmem.ray._coordinator import coordinator
from ipcmem.ray._places import MEMORY_SECONDS, Location, Site, home_of
from ipcmem.settings.checks import check_name
from ipcmem.settings.sizes import MiB

_WAIT_SECONDS = 5.0  # at a time, so that the coordinator does not go on waiting for a caller that has died
_REPLY_SECONDS = 1.0
_CHUNK_BYTES = 32 * MiB


def _snapshot(session: Session, obj: object, pool: Pool | None, seconds: float) -> Contents:
    """A node that joins later must get the same bytes, so nothing in it is left where the program can write."""
    if is_instance(obj, "torch.nn", "Module"):
        from ipcmem.torch._modules import stored_form

        obj = stored_form(obj)
    with memory_limit(seconds), pickling_for_another_daemon():
        until, parcel = deadline(seconds), Parcel(session, obj, None, True)
        has_references = bool(parcel.references)  # even a snapshot takes buffers and packed elements so
        parcel.plan(pool, together=True)
        parcel.place(until)
        contents = read_message(write_message(message_pool(session), parcel, seconds))
        if not has_references:
            return contents
        manifest = crossing.describe(crossing.open_message(session, contents.message))  # which refuses a channel
        if not contents.has_buffers:
            return contents
        pools = [pool_by_id(session, reference.place[0]) for reference in contents.references]
        arrival = crossing.Arrival(session, manifest, pools, until)
        for chunk in manifest.chunks(_CHUNK_BYTES):
            arrival.write(chunk, crossing.read(session, chunk))
        return arrival.finish()


def _publish(name: str, obj: object, pool: Pool | str | None, until: float) -> int:
    session = session_of_client()
    seconds = min(max(until - time.monotonic(), 0), MEMORY_SECONDS)
    contents = _snapshot(session, obj, chosen_pool(session, pool), seconds)
    try:
        homes = [home_of(reference) for reference in contents.references]
        nbytes = sum(reference.place[3] for reference in contents.references)
        location = Location(Site.of(this_node(), session), contents.message)
        return int(Call(coordinator, "publish", name, location, homes, nbytes).result(until))
    except TimeoutError:
        raise TimeoutError(f'"{name}" was not stored in time, even on this node; it may still be') from None
    finally:
        del contents  # or an error's traceback would keep the copy


def broadcast(name: str, obj: object, *, pool: Pool | str | None = None, timeout: float | None = None) -> int:
    """Copies an object into the store of every node, and returns its version once every live node has it.

    A torch module is stored as `ipcmem.torch.share_module` would. A node that joins later gets the latest version.
    """
    check_name(name, "value")
    until = deadline(timeout)
    if ray.util.client.ray.is_connected() or not ray.is_initialized():
        raise RuntimeError(
            "broadcast needs a process on one of Ray's nodes: call ray.init() there, and not with ray://"
        )
    version = _publish(name, obj, pool, until)
    while True:
        seconds = min(until - time.monotonic(), _WAIT_SECONDS)
        try:
            nodes = Call(coordinator, "lagging", name, version, seconds).result(until + _REPLY_SECONDS)
        except TimeoutError:
            nodes = ["unknown"]
        if not nodes:
            return version
        if time.monotonic() >= until:
            raise TimeoutError(
                f'version {version} of "{name}" has not reached {len(nodes)} node(s) in time ({", ".join(nodes[:3])}'
                f"{', ...' * (len(nodes) > 3)}), and is still on its way"
            )
