"""Calibration, the decision rule, and the thresholds and prediction sets that carry statistical guarantees."""
