"""Models that the benchmarks train or download without tfrobust."""
