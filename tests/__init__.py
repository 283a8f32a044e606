"""The folders mirror ipcmem/. They are packages, so that `torch` and `ray` here never pass for the libraries."""
