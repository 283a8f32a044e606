from collections.abc import Callable
from typing import Any

from ipcmem.client.channels.inbox import Inbox

class Server:
    def __init__(
        self, service: Inbox, function: Callable[[Any], Any], most: int = 0, linger: float = 0, dialect: object = None
    ) -> None: ...
    def run(self, limit: int = -1) -> None: ...
