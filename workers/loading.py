"""Finds the controllers that `--controller` names, and reads their settings."""

import difflib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from decklog import extras
from decklog.api.controller import Controller
from decklog.api.declaring.settings import ENVIRONMENT_HANDLE
from decklog.errors import DecklogError
from decklog.models.secret import SecretValue

BUNDLED = (
    "capsule-admission",
    "capsule-tenant",
    "gardener-required-runtime",
    "greenhouse-plugin",
    "kyma-purge",
    "overcommit-class",
)
ENTRY_POINTS = "decklog.controllers"


@dataclass(frozen=True)
class Hosted:
    """A controller with its settings."""

    controller: Controller[Any, Any]
    settings: Any
    secret_settings: Mapping[str, bytes] = field(default_factory=dict, repr=False)


def host(controllers: Sequence[Controller[Any, Any]], environment: Mapping[str, str]) -> list[Hosted]:
    """Read each controller's settings and call its start-up functions."""
    if not controllers:
        raise DecklogError(
            f"name a controller with --controller: {', '.join(BUNDLED)}, or a file of your own"
        )
    hosted: dict[str, Hosted] = {}
    for controller in dict.fromkeys(controllers):
        if controller.name in hosted:
            raise DecklogError(f"two controllers are called {controller.name}: rename one")
        for versions in controller.crds.values():
            versions.check()
        controller.main_function  # noqa: B018 - raises if there is nothing to run
        controller.version  # noqa: B018 - taken now, before its files can be edited
        settings = controller.load_settings(environment)
        handles = [
            value.handle for value in msgspec.structs.astuple(settings) if isinstance(value, SecretValue)
        ]
        values = {handle: environment[handle.removeprefix(ENVIRONMENT_HANDLE)].encode() for handle in handles}
        hosted[controller.name] = Hosted(controller, settings, values)
        for start in controller.starters:
            start(settings)
    return list(hosted.values())


def is_installed(name: str) -> bool:
    """Whether the name is a bundled controller or an entry point, and so safe to take from a recording."""
    return name in BUNDLED or name in _installed()


def load_controllers(names: Iterable[str]) -> list[Controller[Any, Any]]:
    """A name is a bundled controller, an entry point, `module:attribute` or `file.py[:attribute]`.

    A file or an entry point that names no attribute stands for all the controllers at its top level.
    """
    return list(dict.fromkeys(controller for name in names for controller in _load(name)))


def load_controller(name: str) -> Controller[Any, Any]:
    """As `load_controllers`, for a name that stands for one."""
    first, *others = _load(name)
    if others:
        raise DecklogError(f"{name} has several controllers: name one, as in {first.loaded_as}")
    return first


def _load(name: str) -> list[Controller[Any, Any]]:
    place, _, attribute = _locate(name.strip()).partition(":")
    try:
        module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (extra := extras.providing(error.name)):
            extras.require(extra, f"the controller {name}")
        raise DecklogError(f"cannot load controller {name}: {_explain(error)}") from None
    found = {key: value for key, value in vars(module).items() if isinstance(value, Controller)}
    chosen = {controller: key for key, controller in found.items() if attribute in ("", key)}
    if not chosen:
        choices = f"name one of {', '.join(f'{place}:{key}' for key in found)}" if found else "define one"
        raise DecklogError(f"{name} names no Controller: {choices}")
    for controller, key in chosen.items():
        controller.loaded_as = name if len(chosen) == 1 else f"{place}:{key}"
    return list(chosen)


def _locate(name: str) -> str:
    if name in BUNDLED:
        return f"decklog.workers.controllers.{name.replace('-', '_')}:controller"
    if ":" in name or name.endswith(".py"):
        return name
    if name in (installed := _installed()):
        return installed[name]
    known = [*BUNDLED, *sorted(installed)]
    hint = difflib.get_close_matches(name, known, n=1) or [f"one of {', '.join(known)}"]
    raise DecklogError(f"unknown controller {name!r}: use {hint[0]}, module:attribute or a .py file")


def _installed() -> dict[str, str]:
    """What each entry point stands for."""
    from importlib.metadata import entry_points  # It is slow to load, and most starts do without it.

    found = entry_points(group=ENTRY_POINTS)
    return {name: found[name].value for name in found.names}


def _import_module(name: str) -> ModuleType:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise DecklogError(f"there is no file {path}")
    name = path.stem
    if (module := sys.modules.get(name)) is not None:
        if getattr(module, "__file__", None) == str(path):
            return module
        name = f"decklog_controller_{len(sys.modules)}"
    sys.path.append(str(path.parent))  # So that it can import the files beside it.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _explain(error: Exception) -> str:
    """The error, and the last line of the user's own code that led to it."""
    package = str(Path(sys.modules["decklog"].__path__[0]))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(("<", package, sys.prefix, sys.base_prefix))
    ]
    cause = str(error) if isinstance(error, DecklogError) else f"{type(error).__name__}: {error}"
    return f"{cause} (at {frames[-1].filename}:{frames[-1].lineno})" if frames else cause
