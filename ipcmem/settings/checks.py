"""The checks on names and pool settings. Clients run them for a quick error, and the daemon runs them again."""

import contextlib
import numbers
from collections.abc import Iterator
from uuid import UUID

from ipcmem.errors import CudaUnavailable, SettingsConflict
from ipcmem.protocol import OWN_POOLS, PoolSettings
from ipcmem.settings.durations import parse_duration
from ipcmem.settings.sizes import format_size, parse_size

MAX_NAME_BYTES = 255
DEFAULT_TICKET_TTL = 600.0
ASK_THE_SAME = ": ask for the same, or use another name"

# Each kind's backings; the first is the default.
BACKINGS = {"device": ("virtual", "mempool"), "pinned": ("memfd", "mempool"), "host": ("memfd",)}


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a {what} name must be a string, not {name!r}")
    printable = name.replace("\u200c", "").replace("\u200d", "").isprintable()  # some scripts and emoji need joiners
    if not name or not printable or len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"{what} name {name[:300]!r} must be 1 to {MAX_NAME_BYTES} bytes of printable text")
    return name


def as_printable(text: str) -> str:
    """For another process's text on its way into a log or a terminal."""
    return "".join(c if c.isprintable() else "?" for c in text)


def check_same(what: str, setting: str, existing: object, asked: object) -> None:
    """An omitted setting agrees with anything."""
    if asked is not None and asked != existing:
        if setting in ("capacity", "keep") and isinstance(existing, int) and isinstance(asked, int):
            existing, asked = (f"{format_size(size)} ({size} bytes)" for size in (existing, asked))
        raise SettingsConflict(f"{what} exists with {setting} {existing}, not {asked}{ASK_THE_SAME}")


def check_count(count: object, what: str, most: int, least: int = 1) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{what} must be an integer, not {count!r}")
    if not least <= int(count) <= most:
        raise ValueError(f"{what} must be from {least} to {most:,}, not {count}")
    return int(count)


def check_linger(linger: object) -> float:
    if isinstance(linger, bool) or not isinstance(linger, int | float | numbers.Real):
        raise TypeError(f"linger must be a number of seconds, not {linger!r}")
    if not float(linger) >= 0:
        raise ValueError(f"linger must be zero or more seconds, not {linger!r}")
    return float(linger)


def check_flag(flag: object, what: str) -> bool:
    if not isinstance(flag, bool):
        raise TypeError(f"{what} must be True or False, not {flag!r}")
    return flag


def check_writable(writable: object) -> bool | None:
    if not isinstance(writable, bool | None):
        raise TypeError(f"writable must be None, True or False, not {writable!r}")
    return writable


def check_overflow(overflow: object) -> str:
    if not isinstance(overflow, str) or overflow not in ("block", "drop_oldest"):
        raise ValueError(f'overflow must be "block" or "drop_oldest", not {overflow!r}')
    return overflow


def as_uuid(text: str) -> UUID | None:
    try:
        return UUID(text)
    except ValueError:
        return None


def is_built_in(name: str) -> bool:
    return name in ("host", "pinned", "cuda", *OWN_POOLS) or name.startswith("cuda:")


def check_backing(kind: str | None, backing: str | None) -> None:
    if kind is not None and kind not in tuple(BACKINGS):
        raise ValueError(f'kind must be "device", "pinned" or "host", not {kind!r}')
    allowed = BACKINGS[kind] if kind else tuple(dict.fromkeys(name for names in BACKINGS.values() for name in names))
    if backing is not None and backing not in allowed:
        choices = " or ".join(f'"{name}"' for name in allowed)
        raise ValueError(f"backing must be {choices}{f' for a {kind} pool' if kind else ''}, not {backing!r}")


def check_keep(keep: int, capacity: int | None) -> int:
    if capacity is not None and keep > capacity:
        raise ValueError(f"keep {format_size(keep)} is more than the pool's capacity of {format_size(capacity)}")
    return keep


def pool_settings(
    name: object,
    kind: str | None = None,
    capacity: object = None,
    device: str | None = None,
    uuid: object = None,
    backing: str | None = None,
    ticket_ttl: object = None,
    keep: object = None,
) -> PoolSettings:
    name = check_name(name, "pool")
    if as_uuid(name):
        raise ValueError(f"pool name {name!r} reads as a UUID: pass that as uuid=")
    if is_built_in(name) and name not in ("host", "pinned"):
        raise ValueError(f'pool name {name!r} is taken by the built-in pools: use client.pool("cuda:N")')
    check_backing(kind, backing)
    if device is not None and kind not in (None, "device"):
        raise ValueError(f"device is a setting of device pools, and this one is {kind}")
    identity = as_uuid(uuid) if isinstance(uuid, str) else uuid
    if uuid is not None and not isinstance(identity, UUID):
        raise ValueError(f"uuid {uuid!r} is not a UUID")
    ttl = None
    if isinstance(ticket_ttl, str):
        ttl = parse_duration(ticket_ttl, "ticket_ttl")
    elif ticket_ttl is not None:
        if isinstance(ticket_ttl, bool) or not isinstance(ticket_ttl, numbers.Real):
            raise TypeError(f"ticket_ttl must be a number of seconds, not {ticket_ttl!r}")
        ttl = float(ticket_ttl)
        if not ttl >= 0:
            raise ValueError(f"ticket_ttl must be zero or more seconds, not {ticket_ttl!r}")
    size = None if capacity is None else parse_size(capacity, "capacity")
    kept = None if keep is None else check_keep(parse_size(keep, "keep", least=0), size)
    return PoolSettings(name, kind, size, device, identity if isinstance(identity, UUID) else None, backing, ttl, kept)


@contextlib.contextmanager
def explaining_default_kind(name: str, kind: str | None) -> Iterator[None]:
    """Someone who gave no kind may not know that they asked for a GPU."""
    try:
        yield
    except CudaUnavailable as error:
        if kind is not None:
            raise
        raise CudaUnavailable(f'{error}. Pool "{name}" has the default kind, "device"; "host" needs no GPU') from None
