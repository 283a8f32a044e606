"""The sockets to the daemon, and how long a call waits for it."""
