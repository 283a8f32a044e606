"""The daemon's settings, from a TOML file and from flags."""

import codecs
import difflib
import ipaddress
import os
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ipcmem.server.options import Guests, Options, PoolOptions
from ipcmem.settings.address import Address
from ipcmem.settings.checks import check_count, pool_settings
from ipcmem.system import driver

_KEYS = ("address", "allow_uid", "allow_gid", "metrics", "pool")
_POOL_KEYS = ("name", "kind", "capacity", "device", "uuid", "backing", "ticket_ttl", "keep", "reserve")


def _check_keys(table: Collection[str], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, 1)
            advice = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise ValueError(f"unknown key {key!r}: {advice}")


def _read(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeError:
        raise ValueError("it is not UTF-8 text: save it as that") from None
    lines = re.split(r"\r\n|\r|\n", text)
    try:
        table = tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+)", str(error))
        line = lines[int(place[1]) - 1] if place else lines[-1]
        advice = ' Text, and a size with a unit, go in straight quotes: "8GiB".' * ("=" in line and '"' not in line)
        raise ValueError(f"{error}: {line.strip()!r}.{advice}") from None
    _check_keys(table, _KEYS)
    pools = table.get("pool", [])
    table["pool"] = pools = [pools] if isinstance(pools, dict) else pools  # [pool] for [[pool]]
    if not isinstance(pools, list) or not all(isinstance(pool, dict) for pool in pools):
        raise ValueError("pool must be a table for each pool, each headed [[pool]]")
    return table


def can_be_read_again(path: Path) -> bool:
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


def _pool(values: dict[str, Any]) -> PoolOptions:
    if misplaced := sorted(values.keys() & {*_KEYS}):
        raise ValueError(
            f"{misplaced[0]} is the daemon's and not a pool's: in a file, it goes above the first [[pool]]"
        )
    _check_keys(values, _POOL_KEYS)
    if "name" not in values:
        raise ValueError("name is missing")
    values = dict(values)
    reserve = str(values.pop("reserve", False)).lower()
    if reserve not in ("true", "false"):
        raise ValueError(f"reserve must be true or false, not {reserve!r}")
    if "device" in values:
        values["device"] = str(driver.parse_device(values["device"]))
    settings = pool_settings(**values)
    if reserve == "true" and settings.capacity is None:
        raise ValueError("reserve needs a capacity")
    if reserve == "true" and settings.keep is None:
        settings = replace(settings, keep=settings.capacity)
    device = settings.device and driver.uuid_of(settings.device)
    return PoolOptions(replace(settings, device=device), reserve == "true")


def _pools(in_file: list[dict[str, Any]], flags: list[str], file: Path | None) -> list[PoolOptions]:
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
    pools = []
    for source, values in sources:
        try:
            pools.append(_pool(values))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{source}: {error}") from None
    return pools


def _address(text: Any) -> Address:
    if isinstance(text, str) and "$" in (text := os.path.expandvars(text)):
        raise ValueError(f"address {text!r} names an environment variable that is not set")
    return Address.parse(text)


def _ids(ids: object, key: str) -> frozenset[int]:
    return frozenset(check_count(n, key, 2**32 - 2, least=0) for n in (ids if isinstance(ids, list) else [ids]))


def _endpoint(text: object) -> tuple[str, int]:
    match = re.fullmatch(r"\[?(.*?)\]?:(\d{1,5})", text.strip(), re.ASCII) if isinstance(text, str) else None
    if match is None or not 0 < int(match[2]) < 65536:
        raise ValueError(f'metrics {text!r} is not HOST:PORT, like "127.0.0.1:9464"')
    host = "127.0.0.1" if match[1] in ("", "localhost") else match[1]
    try:
        if ipaddress.ip_address(host).is_loopback:
            return host, int(match[2])
    except ValueError:
        pass
    raise ValueError(f"metrics {text!r} is not a loopback address: it has no access control, so put a proxy before it")


def options(
    file: Path | None,
    address: str | None,
    pools: list[str],
    uids: list[int],
    gids: list[int],
    metrics: str | None,
    listening_at: Address | None = None,
) -> Options:
    """A daemon that is `listening_at` an address stays there. Its flags cannot have changed, but its file may."""
    try:
        table = _read(file) if file else {}
        filed_address = _address(table["address"]) if "address" in table else None
        filed_uids, filed_gids = (_ids(table.get(key, []), key) for key in ("allow_uid", "allow_gid"))
        filed_metrics = _endpoint(table["metrics"]) if "metrics" in table else None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file}: {error}") from None
    place = filed_address if address is None else None
    if place and listening_at not in (None, place):
        raise ValueError(f"the address cannot change from {listening_at} to {place} without a stop")
    return Options(
        address=listening_at or place or Address.given(address) or Address.per_user(),
        pools=_pools(table.get("pool", []), pools, file),
        guests=Guests(_ids(uids, "--allow-uid") or filed_uids, _ids(gids, "--allow-gid") or filed_gids),
        metrics=filed_metrics if metrics is None else _endpoint(metrics),
    )
