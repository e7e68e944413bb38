"""Speed, accuracy and GPU benchmarks. The scripts in ``tools/`` are the entry points."""
