"""Stored values, queues and topics: their names, and their dead letters."""
