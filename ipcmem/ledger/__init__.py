"""The tables that the daemon and its clients share, and the native code that works on them.

`layout.pxd` and `steps.pxd` hold the format and every step that changes it. `keeper` is the daemon's side of
the ledger and `core` is a client's.
"""
