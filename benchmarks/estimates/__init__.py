"""Sets estimates and plans beside what the CPU and CUDA compilers make of them."""
