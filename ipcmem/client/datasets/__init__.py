"""Read-only sequences in shared memory: packed elements, and caches of samples."""
