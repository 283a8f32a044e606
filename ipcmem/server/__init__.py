"""The daemon's server. `run` is its life, and `responder` answers each request with the help of the folders.

Each folder imports only those before it: allocator, state, names, clients, sweep, memory, status, transport.
"""

import logging

log = logging.getLogger("ipcmem")
