"""Starting a daemon, and its first process, which outlives each server."""
