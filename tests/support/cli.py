"""Runs commands in the test process, on a small labeled data set."""

import json
import shlex
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from streamhash.cli.main import commands

ROW_COUNT = 400
CLASS_INDICES = np.arange(ROW_COUNT) % 4
CLASS_NAMES = np.array(["ant", "bée", "cat", "dog"])
_random = np.random.default_rng(0)
VECTORS = (3 * _random.normal(size=(4, 16))[CLASS_INDICES] + _random.normal(size=(ROW_COUNT, 16))).astype(
    "f4"
)


def invoke_command(command_line, *arguments, **options):
    return CliRunner().invoke(
        commands, [*shlex.split(command_line), *arguments], catch_exceptions=False, **options
    )


def run_command(command_line, *arguments, **options):
    """Assert that the command succeeds, and return its JSON Lines output."""
    result = invoke_command(command_line, *arguments, **options)
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
