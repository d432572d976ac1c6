"""What the CPU backend needs around its kernels: threads, the C-level API and the ufuncs."""
