# Nothing is offered to other native modules. queues.pyi has the interface for Python.
