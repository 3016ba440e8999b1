"""Models the speed of the default AArch64 kernels with llvm-mca: `python -m benchmarks.mca`."""
