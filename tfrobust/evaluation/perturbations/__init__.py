"""Per-image work of the robustness checks: corrupting and attacking images."""
