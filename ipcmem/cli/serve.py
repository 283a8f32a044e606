"""`ipcmem serve`."""

import logging

from ipcmem import driver
from ipcmem.address import Address
from ipcmem.protocol import PoolSettings
from ipcmem.server import run as server
from ipcmem.settings import pool_settings

_POOL_KEYS = ("name", "kind", "capacity", "device", "uuid", "backing", "ticket_ttl")


def _parse_pool(text: str) -> PoolSettings:
    values: dict[str, str] = {}
    try:
        for item in filter(str.strip, text.split(",")):
            key, equals, value = (part.strip() for part in item.partition("="))
            if not equals or key not in _POOL_KEYS:
                raise ValueError(f"{item.strip()!r} is not KEY=VALUE with one of the keys {', '.join(_POOL_KEYS)}")
            if key in values:
                raise ValueError(f"{key} is given twice")
            values[key] = value
        if "name" not in values:
            raise ValueError("name is missing")
        try:
            ttl = float(values["ticket_ttl"]) if "ticket_ttl" in values else None
        except ValueError:
            raise ValueError(f"ticket_ttl {values['ticket_ttl']!r} is not a number of seconds") from None
        device = values.get("device")
        rest = values.get("uuid"), values.get("backing"), ttl
        settings = pool_settings(values["name"], values.get("kind"), values.get("capacity"), device, *rest)
        if device is None:
            return settings
        return pool_settings(settings.name, settings.kind, settings.capacity, driver.uuid_of(device), *rest)
    except ValueError as error:
        raise ValueError(f"--pool {text}: {error}") from None


def run(address: str | None, pools: list[str]) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    options = server.Options(Address.given(address) or Address.per_user(), [_parse_pool(text) for text in pools])
    server.run(options, ready=lambda: None)
