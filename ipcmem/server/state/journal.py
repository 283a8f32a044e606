"""Dictionaries that outlive the server. Each change is written to a file before anything can depend on it.

A file is a header and then records, each a length and MessagePack: {table: {key: value, or nil if deleted}}. The first
records have everything. When the rest has outgrown them, the other of the two files starts anew: the tables are copied,
a part with each change, then the changes made meanwhile, and last it gets the higher turn. A record that a death cut
short does not count, and nor does a file without a turn.
"""

import os
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from ipcmem import protocol
from ipcmem.server import log
from ipcmem.server.state.descriptor_store import CannotTakeOver

K = TypeVar("K")
V = TypeVar("V")

_HEADER = struct.Struct("<QQ")  # protocol.FORMAT and the turn, in every release
_LENGTH = struct.Struct("<Q")
_SLACK_BYTES = 64 * 1024
_PART = 1024  # entries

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


def _write(fd: int, data: bytes, offset: int) -> int:
    """Returns where it ends."""
    while data:
        written = os.pwrite(fd, data, offset)
        offset, data = offset + written, data[written:]
    return offset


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
        self._renewal: Iterator[None] | None = None
        self._depth = self._turn = self._end = self._limit = 0
        if whole := [data for data in contents if any(_records(data)) and _HEADER.unpack_from(data)[1]]:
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
        return _HEADER.pack(protocol.FORMAT, self._turn + 1) + _framed(self._tables)

    def write_to(self, files: Sequence[int]) -> None:
        self._files = files
        for _ in self._start_anew():
            pass

    def _start_anew(self) -> Iterator[None]:
        old, new, changes_from = self._files[self._turn % 2], self._files[1 - self._turn % 2], self._end
        os.ftruncate(new, 0)
        part: defaultdict[str, dict[Any, Any]] = defaultdict(dict)
        end, room = _write(new, _HEADER.pack(protocol.FORMAT, 0), 0), _PART
        for name, table in self._tables.items():
            for key in list(table):
                if key in table:
                    part[name][key], room = table[key], room - 1
                if not room:
                    end, part, room = _write(new, _framed(part), end), defaultdict(dict), _PART
                    yield
        end = _write(new, _framed(part) + os.pread(old, self._end - changes_from, changes_from), end)
        _write(new, _HEADER.pack(protocol.FORMAT, self._turn + 1), 0)
        self._turn, self._end, self._limit = self._turn + 1, end, 2 * end + _SLACK_BYTES
        os.ftruncate(old, 0)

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
                self._end = _write(self._files[self._turn % 2], _framed(changes), self._end)
                if self._end > self._limit:
                    self._renewal = self._renewal or self._start_anew()
                    self._renewal = self._renewal if next(self._renewal, True) is None else None
        except Exception:
            log.exception("the server cannot save its state")
            os._exit(1)  # its successor starts from what has been saved
