"""Frees what nothing names any more."""
