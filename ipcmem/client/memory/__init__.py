"""Pools, buffers, and the references and tickets that keep a block alive."""
