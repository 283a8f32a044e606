"""This process's CUDA contexts, streams and captures. Nothing here knows of a daemon."""
