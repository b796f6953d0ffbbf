"""CPU kernels: generated inner loops, and a Numba machine that runs whole programs on them."""
