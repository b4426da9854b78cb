"""Simulate uninstalled packages in a subprocess."""


def build_import_blocker(modules):
    """Return code that makes importing `modules` fail. Run it before any other import.

    Setting their entries in `sys.modules` to None would be shorter, but breaks pandas 3.0.
    """
    return f"""
import sys
from importlib.machinery import PathFinder

class BlockingFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {modules!r} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = BlockingFinder
"""
