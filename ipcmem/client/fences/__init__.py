"""Ordering GPU work between processes."""
