import pytest

from tests import kit
from tfrobust.cli import flags
from tfrobust.cli.commands import COMMANDS
from tfrobust.config.options import format_flag_line
from tfrobust.config.study import StudyConfig
from tfrobust.config.train import TrainConfig
from tfrobust.experiments.maeda import list_variants

FLAGFILE = "--dataset=sample:mnist\n--out=my runs/a\n--epochs=2\n--quiet\n"


def parse_keywords(command_name, *arguments):
    return flags.parse_command_line(command_name, COMMANDS[command_name], list(arguments))[1]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("\ufeff" + FLAGFILE.replace("\n", "\r\n"), id="bom_and_crlf"),
        pytest.param(FLAGFILE.replace("\n", " \t\n\n  "), id="blank_lines"),
        pytest.param(FLAGFILE.replace("=", " = "), id="spaces_around_equals"),
        pytest.param(
            "# A comment\n" + FLAGFILE.replace("=", " ").replace("my runs/a", '"my runs/a"').strip(), id="quotes"
        ),
    ],
)
def test_flagfile_formatting_variants(text, tmp_path):
    (tmp_path / "inner").write_bytes(text.encode())
    (tmp_path / "outer").write_text(f"--epochs=9\n--flagfile={tmp_path}/inner")
    expected = {"dataset": "sample:mnist", "out": "my runs/a", "epochs": "2", "quiet": True}
    assert parse_keywords("train", "--flagfile", f"{tmp_path}/inner") == expected
    assert parse_keywords("train", f"--flagfile={tmp_path}/outer") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FLAGFILE.encode("utf-16"), "UTF-8"),
        (b"--out=a --epochs=2", "line 1"),
        (b"--out=a # comment", "line 1"),
        (b"--flagfile=train.flags", "includes itself"),
    ],
)
def test_invalid_flagfile_reports_cause(cli, content, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.flags").write_bytes(content)
    exit_status, _, stderr = cli("train", "--flagfile=train.flags")
    assert exit_status == 1
    assert message in stderr


@pytest.mark.parametrize("path", ["run #2", "a --b", "it's", '"quoted"', "ends\\", " spaced ", "日本語", "a=b", "#"])
def test_flag_line_round_trip(path, tmp_path):
    (tmp_path / "demo.flags").write_text(format_flag_line("out", path), encoding="utf-8")
    assert parse_keywords("demo", f"--flagfile={tmp_path}/demo.flags") == {"out": path}


def test_published_flagfiles_match_study_configurations():
    options_by_name = list_variants(StudyConfig())
    assert len(options_by_name) == 11
    for name, options in options_by_name.items():
        keywords = parse_keywords("train", f"--flagfile={kit.ROOT}/flags/{name}.flags")
        assert keywords.pop("dataset") == "mnist"
        assert keywords.pop("out") == f"runs/{name}"
        assert TrainConfig(**keywords) == TrainConfig(**options)
