"""Image corruptions for any image size, in grayscale or color."""

from tfrobust.corruptions.suites import KINDS, SEVERITY_COUNT, SUITES, choose_suite, corrupt, draw_cells
from tfrobust.corruptions.warping import rotate

__all__ = ["KINDS", "SEVERITY_COUNT", "SUITES", "choose_suite", "corrupt", "draw_cells", "rotate"]
