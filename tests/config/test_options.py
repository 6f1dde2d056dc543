import dataclasses
import inspect

import pytest

import tfrobust
from tfrobust.config.check import CheckConfig
from tfrobust.config.export import ExportConfig
from tfrobust.config.model import ModelConfig
from tfrobust.config.monitor import MonitorConfig
from tfrobust.config.options import Config, accept_options, declare_option
from tfrobust.config.train import TrainConfig
from tfrobust.core.parsers import make_integer_parser

CONFIG_CLASSES = {"check": CheckConfig, "export": ExportConfig, "train": TrainConfig, "monitor": MonitorConfig}


@pytest.mark.parametrize(("name", "config_class"), CONFIG_CLASSES.items())
def test_signature_has_every_option_with_its_default(name, config_class):
    parameters = inspect.signature(getattr(tfrobust, name)).parameters
    defaults = {field.name: parameters[field.name].default for field in dataclasses.fields(config_class)}
    assert config_class(**defaults) == config_class()
    assert inspect.Parameter.VAR_KEYWORD not in {parameter.kind for parameter in parameters.values()}


@pytest.mark.parametrize("name", CONFIG_CLASSES)
def test_docstring_describes_every_parameter(name):
    function = getattr(tfrobust, name)
    parameters = inspect.signature(function).parameters
    assert [parameter for parameter in parameters if f"\n    {parameter}: " not in function.__doc__] == []


def test_one_declaration_provides_keyword_validation_and_help():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class RetryConfig(Config):
        retry_count: int = declare_option(3, make_integer_parser(0), "Ignored with --quiet.")

    @accept_options(RetryConfig)
    def get_retry_count(url, **options):
        return RetryConfig(**options).retry_count

    assert str(inspect.signature(get_retry_count)) == "(url, *, retry_count=3)"
    assert "retry_count: Ignored with quiet=True." in get_retry_count.__doc__
    assert get_retry_count("url") == 3
    assert get_retry_count("url", retry_count="5") == 5
    with pytest.raises(tfrobust.InputError, match="retry_count=-1: expected an integer"):
        get_retry_count("url", retry_count=-1)


def test_misspelled_keyword_suggests_nearest_match():
    with pytest.raises(tfrobust.InputError, match="Did you mean 'input_range'"):
        tfrobust.check("model.keras", "sample:mnist", input_rang=(0, 1))


@pytest.mark.parametrize(
    ("image_size", "expected"),
    [
        (224, ((224, 224),)),
        ((24, 32), ((24, 32),)),
        ("24:32", ((24, 32),)),
        ("28, 112", ((28, 28), (112, 112))),
        ([None, (24, 32)], (None, (24, 32))),
    ],
)
def test_per_model_image_size(image_size, expected):
    assert ModelConfig(image_size=image_size).image_size == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"), [("image_size", "24:32", (24, 32)), ("input_mean", "0.1,0.2,0.3", (0.1, 0.2, 0.3))]
)
def test_per_model_option_has_single_value_in_train(name, text, expected):
    assert getattr(TrainConfig(model="model.keras", **{name: text}), name) == expected


@pytest.mark.parametrize(
    ("config_class", "name", "text", "expected"),
    [
        (ExportConfig, "max_error", "20%", 0.2),
        (ExportConfig, "max_unknown_accepted", "0.7 %", 0.007),
        (ExportConfig, "set_coverage", "99.9%", 0.999),
        (ExportConfig, "known_share", "100%", 1.0),
        (CheckConfig, "epsilon", "3%", 0.03),
        (TrainConfig, "validation_fraction", "10%", 0.1),
    ],
)
def test_fraction_accepts_percentage(config_class, name, text, expected):
    assert getattr(config_class(**{name: text}), name) == expected


@pytest.mark.parametrize(
    ("config_class", "name", "text"),
    [(ExportConfig, "max_error", "100%"), (ExportConfig, "max_error", "%"), (CheckConfig, "threshold", "5%")],
)
def test_invalid_percentage_raises(config_class, name, text):
    with pytest.raises(tfrobust.InputError, match="expected a number"):
        config_class(**{name: text})
