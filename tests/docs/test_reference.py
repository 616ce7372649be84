"""The API reference is built from docstrings, and leaves out whatever has none."""

import griffe
import pytest

PACKAGES = ["kernel", "kernel.stores", "runtime", "providers", "integrations"]

# They implement this protocol without inheriting from it.
PROTOCOLS = {"SQLiteStore": "kernel.stores.Store", "PostgresStore": "kernel.stores.Store"}


@pytest.fixture(scope="module")
def foldline():
    """The source as the reference reads it. Nothing is imported, so no integration's framework is needed."""
    return griffe.load("foldline", allow_inspection=False)


def public_names(module):
    """What it exports, and what its modules do. Only the integrations are imported module by module."""
    if module.exports:
        return [module[name] for name in module.exports]
    own = [member for name, member in module.members.items() if not (member.is_alias or name.startswith("_"))]
    return own + [name for member in own if member.is_module for name in public_names(member)]


def undocumented_methods(owner, foldline):
    """A method may be explained where it is declared: in one of our base classes, or in its protocol."""
    places = [owner, *owner.mro(), *([foldline[PROTOCOLS[owner.name]]] if owner.name in PROTOCOLS else [])]
    return [
        member
        for name, member in owner.all_members.items()
        if (member.is_function or "property" in member.labels)
        and not name.startswith("_")
        and not any(name in place.members and place[name].docstring for place in places)
    ]


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_and_method_has_a_docstring(foldline, package):
    names = [foldline[package], *public_names(foldline[package])]
    missing = [name for name in names if not name.docstring]
    missing += [method for name in names if name.is_class for method in undocumented_methods(name, foldline)]
    assert not missing, "\n".join(item.canonical_path for item in missing)
