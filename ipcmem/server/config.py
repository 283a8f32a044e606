"""The daemon's settings, from a TOML file and from flags."""

import argparse
import contextlib
import io
import ipaddress
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from ipcmem.protocol import PoolSettings
from ipcmem.settings.address import Address
from ipcmem.settings.checks import check_count, pool_settings
from ipcmem.system import driver


@dataclass(frozen=True)
class Guests:
    """Who is admitted besides the daemon's own user."""

    uids: frozenset[int] = frozenset()
    gids: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.uids or self.gids)


@dataclass(frozen=True)
class PoolOptions:
    settings: PoolSettings
    reserve: bool = False  # take the whole capacity at start, and keep it


@dataclass(frozen=True)
class Options:
    address: Address
    pools: Sequence[PoolOptions] = ()
    guests: Guests = Guests()
    metrics: tuple[str, int] | None = None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    address: str | None = None
    allow_uid: Any = []
    allow_gid: Any = []
    metrics: str | None = None
    pool: list[dict[str, Any]] | dict[str, Any] = []  # [[pool]], or [pool] for just one


class _Pool(msgspec.Struct, forbid_unknown_fields=True):
    """`pool_settings` checks the values, as it does for `register_pool`."""

    name: Any
    kind: Any = None
    capacity: Any = None
    device: Any = None
    uuid: Any = None
    backing: Any = None
    ticket_ttl: Any = None
    keep: Any = None
    reserve: bool = False


_KEYS = (
    f"The daemon's keys, which go above the first [[pool]], are {', '.join(_File.__struct_fields__)}. "
    f"A pool's are {', '.join(_Pool.__struct_fields__)}"
)


@contextlib.contextmanager
def _mistakes_in(source: object) -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise ValueError(f"{source}: {error}. {_KEYS}") from None
    except msgspec.DecodeError as error:
        raise ValueError(f'{source}: {error}. Text, and a size with a unit, go in straight quotes: "8GiB"') from None
    except UnicodeError:
        raise ValueError(f"{source}: it is not UTF-8 text: save it as that") from None
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{source}: {getattr(error, 'strerror', error)}") from None


def _read(path: Path) -> _File:
    """In UTF-8 or UTF-16, with any line endings."""
    data = path.read_bytes()
    return msgspec.toml.decode(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read(), type=_File)


def _can_be_read_again(path: Path) -> bool:
    """A pipe cannot, and a later server has other descriptors under /dev/fd."""
    return not (path.is_fifo() or str(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/")))


def _pool_flag(text: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for item in filter(str.strip, text.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise ValueError(f"--pool {text}: {item.strip()!r} is not KEY=VALUE")
        if key in values:
            raise ValueError(f"--pool {text}: {key} is given twice")
        values[key] = value
    return values


def _pool(table: dict[str, Any]) -> PoolOptions:
    values = asdict(msgspec.convert(table, _Pool, strict=False))
    if (reserve := values.pop("reserve")) and values["capacity"] is None:
        raise ValueError("reserve needs a capacity")
    if reserve and values["keep"] is None:
        values["keep"] = values["capacity"]
    if values["device"] is not None:
        values["device"] = str(driver.parse_device(values["device"]))
    settings = pool_settings(**values)
    return PoolOptions(replace(settings, device=settings.device and driver.uuid_of(settings.device)), reserve)


def _pools(in_file: list[dict[str, Any]], flags: list[str], file: Path | None) -> Iterator[PoolOptions]:
    """A flag that names a pool of the file overrides only the keys that it gives."""
    sources = [(f"{file}: pool {values.get('name', n)!r}", values) for n, values in enumerate(in_file, 1)]
    for text in flags:
        values = _pool_flag(text)
        for place, filed in enumerate(in_file):
            if "name" in values and filed.get("name") == values["name"]:
                sources[place] = f"{sources[place][0]} with --pool {text}", sources[place][1] | values
                break
        else:
            sources.append((f"--pool {text}", values))
    for source, values in sources:
        with _mistakes_in(source):
            yield _pool(values)


def _address(text: str) -> Address:
    if "$" in (text := os.path.expandvars(text)):
        raise ValueError(f"address {text!r} names an environment variable that is not set")
    return Address.parse(text)


def _ids(ids: object, key: str) -> frozenset[int]:
    return frozenset(check_count(n, key, 2**32 - 2, least=0) for n in (ids if isinstance(ids, list) else [ids]))


def _endpoint(text: str) -> tuple[str, int]:
    host, colon, port = text.strip().rpartition(":")
    if not (colon and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f'metrics {text!r} is not HOST:PORT, like "127.0.0.1:9464"')
    host = "127.0.0.1" if host.strip("[]") in ("", "localhost") else host.strip("[]")
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return host, int(port)
    raise ValueError(f"metrics {text!r} is not a loopback address: it has no access control, so put a proxy before it")


def options(flags: argparse.Namespace, former: Options | None = None) -> Options:
    """A daemon that has `former` ones stays at their address. Its flags cannot have changed, but its file may."""
    file, listening_at = flags.config, former.address if former else None
    if former and file and not _can_be_read_again(file):
        return former
    with _mistakes_in(file):
        filed = _read(file) if file else _File()
        filed_address = None if filed.address is None else _address(filed.address)
        filed_uids, filed_gids = _ids(filed.allow_uid, "allow_uid"), _ids(filed.allow_gid, "allow_gid")
        filed_metrics = None if filed.metrics is None else _endpoint(filed.metrics)
    place = filed_address if flags.address is None else None
    if place and listening_at not in (None, place):
        raise ValueError(f"the address cannot change from {listening_at} to {place} without a stop")
    return Options(
        address=listening_at or place or Address.given(flags.address) or Address.per_user(),
        pools=list(_pools(filed.pool if isinstance(filed.pool, list) else [filed.pool], flags.pool, file)),
        guests=Guests(
            _ids(flags.allow_uid, "--allow-uid") or filed_uids, _ids(flags.allow_gid, "--allow-gid") or filed_gids
        ),
        metrics=filed_metrics if flags.metrics is None else _endpoint(flags.metrics),
    )
