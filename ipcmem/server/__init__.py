"""The daemon. `space`, `arena`, `registry` and `roster` keep the books and do no I/O."""
