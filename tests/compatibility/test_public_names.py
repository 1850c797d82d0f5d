"""The classes, functions, parameters, commands and options in the released manual must stay.

In `public_names.json`, a parameter that starts with `*` is passed only by keyword.
"""

import inspect
import json
from operator import attrgetter
from pathlib import Path

import click
import pytest

import streamhash as sh
from streamhash.cli.main import commands

RELEASED = json.loads(Path(__file__).with_name("public_names.json").read_text())


@pytest.mark.parametrize("name", RELEASED["classes"])
def test_released_class_is_exported(name):
    assert name in sh.__all__
    assert inspect.isclass(getattr(sh, name))


@pytest.mark.parametrize(("name", "parameters"), RELEASED["functions"].items())
def test_released_function_keeps_its_parameters(name, parameters):
    actual = [key for key in inspect.signature(attrgetter(name)(sh)).parameters if key != "self"]
    positional = [key for key in parameters.split() if not key.startswith("*")]

    assert actual[: len(positional)] == positional
    assert set(parameters.replace("*", "").split()) <= set(actual)


@pytest.mark.parametrize(("name", "options"), RELEASED["commands"].items())
def test_released_command_keeps_its_options(name, options):
    command = commands.get_command(click.Context(commands), name)

    assert set(options.split()) <= {option for parameter in command.params for option in parameter.opts}
