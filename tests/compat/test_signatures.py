"""The drop-ins for other libraries keep their modules, names, parameters and defaults.

Each line of `data/signatures.txt` is `module:name(parameters)`. An attribute has no parameters, and
neither has a name that an earlier line gives in another module.
"""

import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

LINES = (Path(__file__).parent / "data/signatures.txt").read_text().splitlines()
PATHS = [line.partition("(")[0] for line in LINES]


def _signature(function):
    """The parameters of `function`, as they are written without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@pytest.mark.parametrize("line", [line for line in LINES if "(" in line])
def test_a_name_takes_the_calls_that_it_took(line):
    path = line.partition("(")[0]
    assert path + _signature(pkgutil.resolve_name(path)) == line


def test_a_name_is_the_same_in_every_module_that_has_it():
    first = {}
    for path in PATHS:
        value = pkgutil.resolve_name(path)
        assert first.setdefault(path.partition(":")[2], value) is value, path


def test_a_star_import_gives_every_name():
    for path in PATHS:
        module_name, _, name = path.partition(":")
        module = importlib.import_module(module_name)
        assert name.partition(".")[0] in getattr(module, "__all__", vars(module)), path
