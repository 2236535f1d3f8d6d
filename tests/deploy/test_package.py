"""What a wheel holds, by each road to one. The package reaches much of it through symlinks."""

import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from decklog.cli.dev.packaging import prepare_build
from tests.deploy.building import build
from tests.processes import ROOT


def checkout(_):
    return ROOT


def sdist(directory):
    with tarfile.open(build("sdist", ROOT, directory)) as archive:
        archive.extractall(directory / "unpacked", filter="data")
    return next((directory / "unpacked").iterdir())


def docker_context(directory):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in lines
    allowed = {line[1:] for line in lines if line.startswith("!")}

    def ignored(folder, names):
        return set(names) - allowed if Path(folder) == ROOT else {"__pycache__"}

    return shutil.copytree(ROOT, directory / "context", symlinks=True, ignore=ignored)


@pytest.mark.parametrize("source", [checkout, sdist, docker_context, "the installed package"])
def test_wheel_holds_the_whole_package_and_nothing_else(tmp_path, source):
    built = build("wheel", source(tmp_path), tmp_path) if callable(source) else [*prepare_build(tmp_path)][-1]
    with zipfile.ZipFile(built) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
        example = wheel.read("decklog/examples/overcommit-class.yaml")
    assert example == (ROOT / "examples" / "overcommit-class.yaml").read_bytes()
    assert {"decklog/chart/templates/_pod.tpl", "decklog/template/Dockerfile"} <= shipped
    assert {"decklog/migrations/versions/0001_initial.py", "decklog/py.typed"} <= shipped
    assert "decklog/migrations/sqlite.sql" in shipped
    assert shipped == {
        str(Path(folder, name).relative_to(ROOT))
        for folder, _, names in os.walk(ROOT / "decklog", followlinks=True)
        if Path(folder).name != "__pycache__"
        for name in names
    }


def test_preparing_a_build_keeps_the_users_dockerfile_and_leaves_one_wheel(tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM mine")
    (tmp_path / "wheels").mkdir()
    (tmp_path / "wheels" / "decklog-0.0.1-py3-none-any.whl").touch()
    assert list(prepare_build(tmp_path).values()) == [False, True, True]
    assert (tmp_path / "Dockerfile").read_text() == "FROM mine"
    (wheel,) = (tmp_path / "wheels").iterdir()
    assert zipfile.is_zipfile(wheel)
