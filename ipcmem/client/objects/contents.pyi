from enum import IntEnum
from typing import Any

from ipcmem.client.references.reference import Reference

class Access(IntEnum):
    LAST = 0
    LAST_MAPPED = 1
    LAST_COPIED = 2
    OWN = 3
    APART = 4
    READ = 5
    COMMON = 6

class Contents:
    references: list[Reference]
    message: tuple[int, int]
    has_buffers: bool
    def load(self, access: Access) -> Any: ...
    def values(self) -> list[Reference]: ...
    def detach(self) -> None: ...
    def form(self) -> tuple[list[tuple[Any, ...]], bytes, int, int, int]: ...
    def names_whole_block(self, row: tuple[Any, ...]) -> bool: ...

def contents_of(payload: bytes, references: list[Reference]) -> Contents: ...
def read_message(reference: Reference) -> Contents: ...
