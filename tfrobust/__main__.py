"""Runs the command line for `python -m tfrobust`."""

from tfrobust.cli.main import main

main()
