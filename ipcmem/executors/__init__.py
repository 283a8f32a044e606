"""Worker processes that run tasks: a nameless service with servers of its own."""
