from typing import Any

from ipcmem.client.objects.parcel import Parcel
from ipcmem.client.references.base_session import BaseSession
from ipcmem.client.references.reference import Reference
from ipcmem.client.transport.limits import Destination

MAX_SIZE: int
DEFAULT_DELIVERIES: int

def new_channel(
    session: BaseSession,
    size: int,
    max_deliveries: int = ...,
    is_topic: bool = False,
    drop_oldest: bool = False,
    owned: bool = False,
    source: Reference | None = None,
) -> Reference: ...

class Channel(Destination):
    reference: Reference
    session: Any
    label: str
    pool_id: int | None
    is_ours: bool
    drops_oldest: bool
    keeps_failures: bool
    parked: int
    discarded: int
    dropped: int
    limits: tuple[int, int]
    def __init__(
        self,
        reference: Reference,
        label: str = ...,
        pool_id: int | None = None,
        is_named: bool = False,
        upstream: Channel | None = None,
    ) -> None: ...
    def dead_letters(self) -> Reference | None: ...
    def adopt_dead_letters(self, letters: Reference) -> None: ...
    def fetch_parked(self) -> None: ...
    def herald(self) -> None: ...
    def plan(self, parcel: Parcel) -> bool: ...
    def write(self, parcel: Parcel, until: float) -> Reference: ...
    def send(self, message: Reference, until: float) -> bool: ...
    def offer(self, message: Reference) -> Channel | None: ...
    def qsize(self) -> int: ...
    def full(self) -> bool: ...
    def shut_down(self) -> None: ...

MAX_SUBSCRIBERS: int

class Fanout(Channel):
    def subscribers(self) -> list[Channel]: ...
    def enlist(self, queue: Reference) -> bool: ...
    def await_subscribers(self, count: int, until: float) -> bool: ...

class BaseTopic:
    def publish(self, obj: object, timeout: float | None = None, *, stream: object = None) -> None: ...
