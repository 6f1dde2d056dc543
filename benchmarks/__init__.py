"""Benchmarks of tfrobust against its alternatives, on identical workloads. See docs/performance.md."""
