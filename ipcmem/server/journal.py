"""Dictionaries that outlive the server. Each change is written to a file before anything can depend on it.

A file is a header and then records, each a length and MessagePack: {table: {key: value, or nil if deleted}}. The first
record has everything. When the rest has outgrown it, the other of the two files starts anew with a higher turn. A
record that a death cut short does not count, and nor does a file without a whole first record.
"""

import logging
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from ipcmem import protocol
from ipcmem.server.fdstore import CannotTakeOver

log = logging.getLogger("ipcmem")

K = TypeVar("K")
V = TypeVar("V")

_HEADER = struct.Struct("<QQ")  # protocol.FORMAT and the turn, in every release
_LENGTH = struct.Struct("<Q")
_SLACK_BYTES = 64 * 1024

_encode = msgspec.msgpack.Encoder().encode
_decode_record = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode


class Table(dict[K, V]):
    """Assignment and `del` are saved. After changing a value in place, assign it again."""

    def __init__(self, journal: "Journal", name: str) -> None:
        self._journal, self._name = journal, name

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        self._journal.note(self._name, key, value)

    def __delitem__(self, key: K) -> None:
        super().__delitem__(key)
        self._journal.note(self._name, key, None)


def _records(data: bytes) -> Iterator[memoryview]:
    start = _HEADER.size
    while (body := start + _LENGTH.size) <= len(data):
        start = body + _LENGTH.unpack_from(data, start)[0]
        if start <= len(data):
            yield memoryview(data)[body:start]


def _framed(record: object) -> bytes:
    data = _encode(record)
    return _LENGTH.pack(len(data)) + data


class Journal:
    """Starts from the contents of the files, and writes nothing until `write_to`.

    The changes inside its `with` block are saved together as that ends, even by an exception. It must not await.
    """

    def __init__(self, contents: Sequence[bytes] = ()) -> None:
        self._tables: dict[str, Table[Any, Any]] = {}
        self._found: dict[str, list[msgspec.Raw]] = {}
        self._changes: dict[str, dict[Any, Any]] = {}
        self._effects: list[Callable[[], object]] = []
        self._files: Sequence[int] = ()
        self._depth = self._turn = self._end = self._limit = 0
        if whole := [data for data in contents if any(_records(data))]:
            self._read(max(whole, key=_HEADER.unpack_from))

    def _read(self, data: bytes) -> None:
        theirs, self._turn = _HEADER.unpack_from(data)
        if theirs != protocol.FORMAT:
            raise CannotTakeOver(f"the daemon's ledger has format {theirs}, and this release has {protocol.FORMAT}")
        for record in _records(data):
            for name, changes in _decode_record(record).items():
                self._found.setdefault(name, []).append(changes)

    def table(self, name: str, key: type[K], value: type[V]) -> Table[K, V]:
        table: Table[K, V] = Table(self, name)
        decode = msgspec.msgpack.Decoder(dict[key, value | None]).decode  # type: ignore[valid-type]
        try:
            for changes in map(decode, self._found.pop(name, ())):
                table.update(changes)
                for deleted in [key for key, value in changes.items() if value is None]:
                    table.pop(deleted)
        except msgspec.DecodeError as error:
            raise CannotTakeOver(f"this release cannot read the daemon's {name}: {error}") from None
        self._tables[name] = table
        return table

    def snapshot(self) -> bytes:
        return _HEADER.pack(protocol.FORMAT, self._turn) + _framed(self._tables)

    def write_to(self, files: Sequence[int]) -> None:
        self._files = files
        self._start_anew()

    def _start_anew(self) -> None:
        self._turn += 1
        new, old = self._files[self._turn % 2], self._files[1 - self._turn % 2]
        os.ftruncate(new, 0)
        self._end = 0
        self._append(self.snapshot())
        self._limit = 2 * self._end + _SLACK_BYTES
        os.ftruncate(old, 0)

    def _append(self, data: bytes) -> None:
        while data:
            written = os.pwrite(self._files[self._turn % 2], data, self._end)
            self._end, data = self._end + written, data[written:]

    def note(self, table: str, key: object, value: object) -> None:
        self._changes.setdefault(table, {})[key] = value
        if not self._depth:
            self._commit()

    def after(self, effect: Callable[[], object]) -> None:
        """Calls it once the changes so far are saved."""
        if self._depth:
            self._effects.append(effect)
        else:
            effect()

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._commit()
            effects, self._effects = self._effects, []
            for effect in effects:
                effect()

    def _commit(self) -> None:
        changes, self._changes = self._changes, {}
        try:
            if changes and self._files:
                self._append(_framed(changes))
                if self._end > self._limit:
                    self._start_anew()
        except Exception:
            log.exception("the server cannot save its state")
            os._exit(1)  # its successor starts from what has been saved
