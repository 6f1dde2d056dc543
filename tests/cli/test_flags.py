import inspect
from pathlib import Path

import pytest

import tfrobust
from tfrobust.cli import flags
from tfrobust.cli.commands import COMMANDS
from tfrobust.core.keywords import format_for_caller


def parse_check_flags(*arguments):
    return flags.parse_command_line("check", COMMANDS["check"], ["model", "--dataset=data", *arguments])[1]


@pytest.mark.parametrize("name", ["train", "check", "export", "monitor"])
def test_every_flag_is_rewritten_as_a_parameter_of_the_function(name):
    parameters = inspect.signature(getattr(tfrobust, name)).parameters
    flag_names = {flag.name for flag in COMMANDS[name].list_flags()} - {"verbose"}
    keywords = {format_for_caller(f"--{flag_name}=1").removesuffix("=1") for flag_name in flag_names}
    assert keywords - set(parameters) == set()


def test_verbose_flag_is_not_rewritten():
    assert format_for_caller("Pass --verbose.") == "Pass --verbose."


@pytest.mark.parametrize(("name", "flag"), [("train", "flip"), ("check", "thumbnails"), ("monitor", "thumbnails")])
def test_boolean_flag_that_defaults_to_true_is_listed_negated(name, flag):
    command = COMMANDS[name]
    arguments = ["model"] * command.min_argument_count + ["--dataset=data", "--out=out", f"--no{flag}"]
    assert f"  --no{flag} " in flags.format_help(name, command)
    assert flags.parse_command_line(name, command, arguments)[1][flag] is False


def test_repeated_flags_accumulate_and_home_directory_is_expanded():
    arguments = ["a", "b", "--dataset=data", "--out=~/out", "--ood=x", "--ood", "y"]
    positional_arguments, keywords = flags.parse_command_line("export", COMMANDS["export"], arguments)
    assert positional_arguments == ["a", "b"]
    assert keywords == {"dataset": "data", "out": str(Path.home() / "out"), "ood": ["x", "y"]}


@pytest.mark.parametrize(
    ("arguments", "keyword", "expected"),
    [
        (["--input-range=-1:1"], "input_range", "-1:1"),
        (["--label-column", "my-label"], "label_column", "my-label"),
        (["--allow-weak-classes"], "allow_weak_classes", True),
        (["--no-thumbnails"], "thumbnails", False),
        (["--nofull-grid"], "full_grid", False),
    ],
)
def test_hyphens_are_accepted_for_underscores(arguments, keyword, expected, tmp_path):
    (tmp_path / "check.flags").write_text(" ".join(arguments))
    assert parse_check_flags(*arguments)[keyword] == expected
    assert parse_check_flags(f"--flagfile={tmp_path / 'check.flags'}")[keyword] == expected


@pytest.mark.parametrize(("flag", "keyword"), [("ood", "ood"), ("import", "imports")])
def test_existing_path_with_comma_is_one_value(flag, keyword, tmp_path):
    path = tmp_path / "cats, dogs"
    path.mkdir()
    assert parse_check_flags(f"--{flag}={path}", f"--{flag}=a,b")[keyword] == [str(path), "a", "b"]


def test_empty_requirement_after_valid_one_raises():
    with pytest.raises(tfrobust.InputError, match="is empty"):
        parse_check_flags("--require=accuracy>=0.9", "--require=")


@pytest.mark.parametrize("flag", ["--checks=acuracy", "--rank_by=acuracy", "--require=acuracy>=0.9"])
def test_check_and_metric_names_are_validated_during_parsing(flag):
    with pytest.raises(tfrobust.InputError, match=r"Unknown \w+ 'acuracy'"):
        parse_check_flags(flag)
