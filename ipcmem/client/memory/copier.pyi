from ipcmem.client.memory.copies import Copy
from ipcmem.client.references.base_session import BaseSession

def copy_into_pool(session: BaseSession, copies: list[Copy], order: object = None) -> bool: ...
