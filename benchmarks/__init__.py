"""Benchmarks: ratios from interleaved rounds in one run. See docs/benchmarks.md."""
