"""Selects the subcommand, and converts errors to messages and exit statuses."""

import contextlib
import os

import tfrobust
from tfrobust.cli import flags
from tfrobust.cli.commands import COMMANDS, EXIT_FAILURE, EXIT_SUCCESS, print_result
from tfrobust.cli.interrupt import EXIT_INTERRUPTED
from tfrobust.core.errors import InputError, MachineError, create_unknown_name_error, translate_resource_errors
from tfrobust.core.keywords import use_flag_syntax
from tfrobust.core.runtime.progress import log_progress

_HELP_FLAGS = {"-h", "--help", "-help", "--helpshort", "--helpfull"}


def _format_overview() -> str:
    summary = (tfrobust.__doc__ or "").split("\n")[0]
    rows = [f"  {name:<10} {command.summary}" for name, command in COMMANDS.items()]
    footer = "`tfrobust COMMAND --help` lists a command's flags."
    return "\n".join(["Usage: tfrobust COMMAND [flags]", "", summary, "", *rows, "", footer])


def _initialize_libraries(*, verbose: bool) -> None:
    from absl import logging

    from tfrobust.backends.tensorflow.tf_logging import start_tensorflow

    logging.set_verbosity(logging.INFO if verbose else logging.ERROR)
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "2":  # Level 2 logs each corrupt file, which duplicates our error.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    start_tensorflow(verbose=verbose)


def _run_command(name: str, arguments: list[str]) -> int:
    if name in (*_HELP_FLAGS, "help"):
        topic = next((argument for argument in arguments if argument in COMMANDS), None)
        print_result(flags.format_help(topic, COMMANDS[topic]) if topic else _format_overview())
    elif name == "--version":
        print_result(tfrobust.__version__)
    elif name.startswith("-"):
        raise InputError(f"Expected a command as the first argument, got {name}.\n{_format_overview()}")
    elif name not in COMMANDS:
        raise create_unknown_name_error("command", name, COMMANDS)
    elif _HELP_FLAGS & set(arguments):
        print_result(flags.format_help(name, COMMANDS[name]))
    else:
        positional_arguments, keywords = flags.parse_command_line(name, COMMANDS[name], arguments)
        _initialize_libraries(verbose=keywords.pop("verbose", False))
        return COMMANDS[name].run(*positional_arguments, **keywords)
    return EXIT_SUCCESS


def dispatch_command(arguments: list[str]) -> int:
    """Runs the command line `arguments`, which exclude the program's name, and returns the exit status."""
    if not arguments:
        log_progress(_format_overview())
        return EXIT_FAILURE
    with use_flag_syntax():
        try:
            with translate_resource_errors():
                return _run_command(arguments[0], arguments[1:])
        except KeyboardInterrupt:
            return EXIT_INTERRUPTED
        except BrokenPipeError:  # The reader, such as `head`, closed the pipe, which needs no message.
            return EXIT_FAILURE
        except (InputError, MachineError, OSError) as error:
            if isinstance(error, MachineError) and error.report is not None:
                with contextlib.suppress(MachineError, BrokenPipeError):
                    print_result(error.report)
            if "--verbose" in arguments:
                raise
            has_hint = isinstance(error, InputError | MachineError)
            hint = "" if has_hint else "\nEarlier results are intact. Fix the cause and rerun the command."
            log_progress(f"Error: {error}{hint}")
            return EXIT_FAILURE
