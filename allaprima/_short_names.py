"""Makes `engine` and `kernels` second names of the modules `allaprima.engine` and `allaprima.kernels`.

An installed copy calls `install` at interpreter startup, from `allaprima.start` or, before Python 3.15, from
`allaprima.pth`. In a checkout, Python finds the two directories first, and their `__init__.py` calls `alias_module`.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

SHORT_NAMES = ("engine", "kernels")


def alias_module(name: str) -> None:
    """If `name` is a short name, replace its entry in `sys.modules` with the module `allaprima.{name}`."""
    if name.partition(".")[0] not in SHORT_NAMES:
        return
    module = sys.modules[name] = import_module(f"allaprima.{name}")
    install()
    # Importing a submodule binds it in its package, which would replace a function such as `kernels.self_check`.
    for attribute, value in list(vars(module).items()):
        if sys.modules.get(f"{module.__name__}.{attribute}", value) is not value:
            sys.modules[f"{name}.{attribute}"] = sys.modules[f"{module.__name__}.{attribute}"]


class _AliasLoader:
    def __init__(self, target: ModuleSpec) -> None:
        self.target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        alias_module(module.__name__)

    def get_code(self, name: str) -> Any:
        """Return the code that `python -m {name}` runs."""
        return self.target.loader.get_code(self.target.name)  # type: ignore[union-attr]


def _create_alias_spec(name: str) -> ModuleSpec | None:
    from importlib.util import find_spec  # imported late, because this module runs at every interpreter startup

    if (target := find_spec(f"allaprima.{name}")) is None:
        return None
    spec = ModuleSpec(name, _AliasLoader(target), origin=target.origin)  # type: ignore[arg-type]
    spec.submodule_search_locations = target.submodule_search_locations
    return spec


class _PackageFinder:
    """Runs last, so that any other package of either name takes precedence, even a namespace package."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return _create_alias_spec(name) if name in SHORT_NAMES else None


class _SubmoduleFinder:
    """Runs first, because the default finder would load a second copy from the aliased package's `__path__`."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        is_aliased = getattr(sys.modules.get(package), "__name__", None) == f"allaprima.{package}"
        return _create_alias_spec(name) if is_aliased else None


def install() -> None:
    if _PackageFinder not in sys.meta_path:
        sys.meta_path[:] = [_SubmoduleFinder, *sys.meta_path, _PackageFinder]
