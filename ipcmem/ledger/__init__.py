"""The tables that the daemon and its clients share: their format, and every step that changes them.

Both sides compile these files in. They call nothing else of ipcmem.
"""
