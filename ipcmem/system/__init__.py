"""The kernel and the CUDA driver, as both sides call them."""
