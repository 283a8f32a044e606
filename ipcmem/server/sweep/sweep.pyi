from collections.abc import Callable, Iterator

from ipcmem.server.ledger import Ledger

class Sweep:
    has_queues_in_items: bool
    owned: list[tuple[int, int]]
    def __init__(
        self, ledger: Ledger, pages: Callable[[], list[int]], note_doomed: Callable[[tuple[int, int]], None]
    ) -> None: ...
    def in_messages(self, pool_id: int) -> tuple[int, int]: ...
    def steps(self) -> Iterator[None]: ...

class Circles:
    found: list[tuple[int, int]]
    def __init__(
        self, ledger: Ledger, pages: Callable[[], list[int]], parked_for: Callable[[tuple[int, int]], list[int]]
    ) -> None: ...
    def steps(self) -> Iterator[None]: ...
