"""Mirrors, by the same tests on the CPU and on a GPU. `tests/gpu/test_models.py` has what needs one."""
