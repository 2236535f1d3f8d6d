"""Fixtures for testing a controller. pytest loads this in every project, so it imports late."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from decklog import Controller
    from decklog.sandbox import ControlPlane
    from decklog.testing import Rig


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ControlPlane]:
    """A real Kubernetes control plane on loopback, which all tests share."""
    from decklog.sandbox import ControlPlane

    with ControlPlane(tmp_path_factory.mktemp("cluster"), controller_manager=True, audit_log=True) as plane:
        yield plane


@pytest.fixture
def rig_options() -> dict[str, Any]:
    """Override this to pass `crds`, `env` and the other options of `Rig`."""
    return {}


@pytest.fixture
def rig(
    controller: Controller[Any, Any], rig_options: dict[str, Any], control_plane: ControlPlane
) -> Iterator[Rig]:
    """Runs the controller that your `controller` fixture returns, and removes the test's objects after it."""
    from decklog.testing.scratch import ScratchRig

    with ScratchRig(control_plane, controller, **rig_options) as running:
        yield running
