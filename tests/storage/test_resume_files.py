import numpy as np
import pytest

from tests import kit
from tfrobust.storage.resume_files import RESUME_FILES, is_resume_file


@pytest.mark.parametrize(
    ("directory", "name"),
    [
        ("tests/fixtures/format1/unfinished", "checkpoint.npz"),
        ("tests/fixtures/format2/unfinished", "checkpoint.npz"),
        ("tests/fixtures/format1/training", "train.flags"),
        ("tests/fixtures/format2/training", "train.flags"),
        ("results/maeda", "numbers.json"),
        ("results/photos", "numbers.json"),
    ],
)
def test_resume_file_is_identified_in_every_format(directory, name):
    assert is_resume_file(kit.ROOT / directory, name)


@pytest.mark.parametrize("name", RESUME_FILES)
def test_user_file_with_the_same_name_is_not_a_resume_file(tmp_path, name):
    (tmp_path / "train.flags").write_text("--dataset=sample:mnist\n--out=here\n")
    (tmp_path / "numbers.json").write_text("[1, 2]")
    np.savez(tmp_path / "checkpoint.npz", header=np.zeros(3))
    assert not is_resume_file(tmp_path, name)
