import pytest

import tfrobust
from tests import kit
from tests.exporting.exports import CLASS_NAMES, IMAGES, LABELS, load_signatures


@pytest.fixture(scope="package")
def exported(keras_model_path, tmp_path_factory):
    """A shared export with most options set, as its directory, its record and a function that serves it."""
    directory = tmp_path_factory.mktemp("export")
    record = tfrobust.export(
        keras_model_path,
        (IMAGES[:1200], LABELS[:1200]),
        directory,
        ood=kit.load_clothes(),
        max_error=0.03,
        set_coverage=0.99,
        classes=CLASS_NAMES,
        quiet=True,
    )
    return directory, record, load_signatures(directory)
