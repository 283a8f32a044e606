from collections.abc import Sequence
from typing import Any

from ipcmem.client.channels.channel import Channel
from ipcmem.client.references.base_session import BaseSession

class Watch:
    session: BaseSession
    def __init__(
        self,
        session: BaseSession,
        channels: Sequence[Channel],
        room: bool = False,
        checksum: int = 0,
        token: int | None = None,
    ) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def is_ready(self) -> bool: ...
    def readers_with_news(self) -> list[Any]: ...
    def await_news(self, until: float) -> list[Any]: ...

class Relay:
    fd: int
    def __init__(self, session: BaseSession) -> None: ...

def watch_readers(readers: list[Any]) -> Watch: ...
