"""The daemon's names for stored values, queues and topics."""

from ipcmem import protocol
from ipcmem.client.session import Session
from ipcmem.ledger import core


def look_up(session: Session, space: protocol.Space, name: str) -> tuple[core.Hold, protocol.Named] | None:
    while named := session.link.call(protocol.LookUp(space, name)):
        if hold := session.acquire(named.block, named.generation):
            return hold, named
    return None  # and if it was replaced between the reply and our reference, we asked again
