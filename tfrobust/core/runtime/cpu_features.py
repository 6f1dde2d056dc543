"""Detects the instruction set extensions of the CPU."""

from pathlib import Path


def read_cpu_features() -> frozenset[str]:
    """Returns the tokens of `/proc/cpuinfo`, which include feature flags such as "avx2". Empty except on Linux."""
    cpuinfo_path = Path("/proc/cpuinfo")
    return frozenset(cpuinfo_path.read_text().split() if cpuinfo_path.exists() else ())
