from typing import Any

from ipcmem.client.references.base_session import BaseSession

UNATTACHED: str

def enter_child() -> None: ...
def inherited_sessions() -> list[Any]: ...

class Heir:
    session: BaseSession
    def __init__(self, session: BaseSession, link: object) -> None: ...
