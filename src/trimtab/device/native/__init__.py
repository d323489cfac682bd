"""Kernels for x86 CPUs, in C++, which are compiled on first use."""
