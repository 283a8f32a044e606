# Nothing is offered to other native modules. sweep.pyi has the interface for Python.
