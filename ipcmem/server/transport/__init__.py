"""The two sockets: requests, and admission with descriptors."""
