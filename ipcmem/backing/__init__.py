"""The ways to make a segment, in the daemon, and to map it, in a client."""

from ipcmem.backing import memfd, mempool, sparse, virtual
from ipcmem.backing.base import Backing

BACKINGS: dict[str, type[Backing]] = {
    "memfd": memfd.Memfd,
    "virtual": virtual.Virtual,
    "mempool": mempool.Mempool,
    "sparse": sparse.Sparse,
}
