import shutil

from tests import kit
from tfrobust.backends.model_files import get_size_on_disk

FORMAT1_DIRECTORY = kit.ROOT / "tests/fixtures/format1"


def test_size_on_disk_excludes_unrelated_files(tmp_path):
    for name in ("export", "report"):
        shutil.copytree(FORMAT1_DIRECTORY / name, tmp_path, dirs_exist_ok=True)
    assert get_size_on_disk(tmp_path) == sum(
        path.stat().st_size for path in (FORMAT1_DIRECTORY / "export").rglob("*") if path.is_file()
    )
