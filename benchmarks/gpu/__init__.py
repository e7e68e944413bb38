"""Run the CUDA tests and the speed benchmark on a GPU: ``tools/check_gpu.py``."""
