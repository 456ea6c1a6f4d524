"""The benchmarks behind docs/performance.md. Start them with `make bench`."""
