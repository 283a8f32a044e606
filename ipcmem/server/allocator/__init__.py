"""Where a pool's blocks go, when it grows, and what it gives back. Nothing here does I/O."""
