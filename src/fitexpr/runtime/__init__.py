"""JIT compilation, the kernel cache, threads, resource limits and file output."""
