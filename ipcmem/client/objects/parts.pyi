from ipcmem.client.memory.copies import Copy
from ipcmem.client.memory.pool import Pool

def may_hold_tensors(obj: object) -> bool: ...
def aligned(end: int) -> int: ...
def common_blocks(pieces: list[Piece]) -> list[tuple[int, list[Piece]]]: ...

class Piece(Copy):
    pool: Pool
    size: int
    out_of_band: bool
    is_pickle: bool
