"""Holds the software CUDA driver to kernels that Triton wrote, and to faults planted in them."""
