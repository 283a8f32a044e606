class Records:
    identity: bytes
    dead: bool
    orphaned: bool
    failure: str | None
    doorbell: int
    dozing: bool
    draining: int
    taker: int
    ref_count: int
    record_count: int
    def __init__(self, ledger_fd: int, identity: bytes, path: bytes) -> None: ...
    def add_pages(self, pages: list[int]) -> None: ...
    def is_live(self, block: int, generation: int) -> bool: ...
    def check_alive(self) -> int: ...
