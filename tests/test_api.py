"""The public API is described in full, and each class has a name of its own."""

import ast
import collections
import doctest
import inspect
import re
from pathlib import Path

import pytest

import dpshift

PUBLIC = {name: getattr(dpshift, name) for name in dpshift.__all__ if name != "models"} | {
    f"models.{name}": model for name, model in dpshift.models.ARCHITECTURES.items()
}


def arguments(thing):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return []
    names = list(inspect.signature(thing).parameters)
    is_flax_module = names[-2:] == ["parent", "name"]
    return names[:-2] if is_flax_module else names


def described_arguments(docstring):
    """The names that start an entry under `Args:` or `Attributes:`, as in "x, y: the rows"."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", docstring, re.MULTILINE)
    entries = re.findall(r"^ {2,4}([\w*]+(?:, [\w*]+)*): \S", "".join(sections), re.MULTILINE)
    return {name.lstrip("*") for entry in entries for name in entry.split(", ")}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example(name):
    examples = doctest.DocTestParser().get_examples(PUBLIC[name].__doc__ or "")
    assert any(name.rpartition(".")[2] in example.source for example in examples)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_describes_each_argument(name):
    described = described_arguments(inspect.getdoc(PUBLIC[name]) or "")
    assert [each for each in arguments(PUBLIC[name]) if each not in described] == []


def test_an_argument_that_is_only_mentioned_is_not_described():
    docstring = "Uses `z`.\n\nArgs:\n  x, y: the rows, unlike\n      z.\n  w:\n\nReturns:\n  z: it."
    assert described_arguments(docstring) == {"x", "y"}


def test_no_class_name_is_defined_twice():
    package, places = Path(dpshift.__file__).parent, collections.defaultdict(list)
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(path.relative_to(package)))
    assert "Plan" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
