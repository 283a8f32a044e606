from collections.abc import Collection
from pickle import Pickler
from typing import Any, overload

from ipcmem.client.memory.base_pool import BasePool
from ipcmem.client.objects.parts import Piece
from ipcmem.client.references.base_session import BaseSession
from ipcmem.client.references.reference import Reference

READ_ONLY: Reference
INLINE_BYTES: int

def reducer_override(pickler: object, obj: object) -> Any: ...
def parcel_of(
    session: BaseSession,
    references: list[Reference],
    rows: list[tuple[Any, ...]],
    data: bytes,
    inline_size: int,
    body_size: int,
    spilled: int,
) -> Parcel: ...

class MultiprocessingPickler(Pickler):
    def reducer_override(self, obj: Any) -> Any: ...

class Parcel:
    pieces: list[Piece]
    references: list[Reference]
    order: Any
    copying: bool
    pickle_size: int
    has_values: bool
    def __init__(
        self,
        session: BaseSession,
        obj: object,
        stream: object = None,
        snapshot: bool = False,
        mover: object = None,
        writable: bool | None = None,
        given: Collection[Reference] = (),
        dialect: object = None,
    ) -> None: ...
    def plan(self, chosen: BasePool | None, together: bool = False, stay: bool = False, room: int = 0) -> bool: ...
    def place(self, until: float) -> None: ...
    def payload(self) -> bytes: ...

@overload
def write_message(pool: BasePool, parcel: Parcel, timeout: float | None) -> Reference: ...
@overload
def write_message(pool: BasePool, parcel: Parcel, timeout: float | None, ask: bool) -> Reference | None: ...
def fences_in(reference: Reference) -> list[int]: ...
