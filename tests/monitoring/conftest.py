import pytest

import tfrobust
from tests.monitoring.samples import ALL_IMAGES, ALL_LABELS, CLASS_NAMES, FORMAT1_FIXTURES


@pytest.fixture(scope="package")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    tfrobust.export(
        FORMAT1_FIXTURES / "training",
        (ALL_IMAGES[:1200], ALL_LABELS[:1200]),
        directory,
        classes=CLASS_NAMES,
        max_error=0.25,
        quiet=True,
    )
    return directory
