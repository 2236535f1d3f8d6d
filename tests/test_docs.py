"""The manual names everything public, its links lead somewhere, and the README's controller works."""

import re

import pytest

import decklog
from decklog.cli.main import COMMANDS
from decklog.cli.main import decklog as command_line
from decklog.workers.loading import load_controller
from tests.docs.snippets import PAGES, ROOT


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_architecture_page_names_files_and_functions_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    places = re.findall(r"(?:`(\w+)` in )?`((?:decklog|store|watcher|workers)/[\w/.]*)`", page)
    assert any(function for function, _ in places)
    for function, path in places:
        assert (ROOT / path).exists(), path
        assert not function or f"def {function}(" in (ROOT / path).read_text(), f"{function} in {path}"


def test_reference_has_an_entry_for_every_export_and_context_call():
    page = (ROOT / "docs" / "reference.md").read_text()
    entries = set(re.findall(r"^#+ `(?:Client\.|Context\.)?(\w+)`$", page, re.MULTILINE))
    calls = {name for name in dir(decklog.Context) if not name.startswith("_")}
    assert {*decklog.__all__, *calls} - entries == set()


def test_command_page_names_every_command_and_variable():
    words = set(re.findall(r"\w[\w-]*", (ROOT / "docs" / "cli.md").read_text()))
    options = [option for name in COMMANDS for option in command_line.get_command(None, name).params]
    assert {*COMMANDS, *(option.envvar for option in options if option.envvar)} - words == set()


def test_readme_controller_works(open_rig, tmp_path):
    source = tmp_path / "readme_widgets.py"
    code = re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    source.write_text(code.replace("example.com", "readme.example.com"))
    with open_rig(load_controller(str(source)), namespaces=["readme"]) as rig:
        metadata = {"name": "one", "namespace": "readme"}
        rig.apply(
            {
                "apiVersion": "readme.example.com/v1",
                "kind": "Widget",
                "metadata": metadata,
                "spec": {"value": "1"},
            }
        )
        rig.settle()
        assert rig.get("configmap", "one", "readme")["data"] == {"value": "1"}
