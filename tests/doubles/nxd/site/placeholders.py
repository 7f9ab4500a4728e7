"""Serves whatever is imported from a closed package and not written out here, chiefly kernels that never run."""

import importlib.abc
import importlib.machinery
import sys


class Placeholder(type):
    """A class whose every attribute, item and instance is another such class."""

    def __getattr__(cls, name):
        return placeholder(name)

    def __getitem__(cls, item):
        return cls

    def __call__(cls, *args, **kwargs):
        if cls.__module__ != __name__:  # One of the library's own classes, derived from a placeholder.
            return super().__call__(*args, **kwargs)
        return placeholder(cls.__name__)


def placeholder(name):
    """Also fit to be a module's `__getattr__`."""
    if name.startswith("__"):
        raise AttributeError(name)
    return Placeholder(name, (), {})


class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package, members):
        self.package, self.members = package, members

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] == self.package:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        vars(module).update(self.members, __getattr__=placeholder)


def serve(package, **members):
    """Make every module of `package` that has no file importable. Each holds `members`, and placeholders."""
    sys.meta_path.append(Importer(package, members))
