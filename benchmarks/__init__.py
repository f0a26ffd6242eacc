"""`python -m benchmarks` times this package against a conventional PyTorch pipeline. See docs/performance.md."""
