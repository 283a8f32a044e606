# Nothing is offered to other native modules. block_group.pyi has the interface for Python.
