"""Calls: a queue of requests, and a mailbox for each caller's replies. Services and executors are built on them."""
