"""The console of a real `decklog run`, in Chromium."""

import os
import re
import shlex
import signal
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from decklog.store.db.database import Database
from decklog.testing import wait
from tests.console.chromium import launch_options
from tests.console.histories import FAILED, LONG_NAME, fill_large
from tests.console.scene import MARKUP, staged
from tests.console.serving import BEARER, serving_in_a_thread
from tests.console.widgets import widget
from tests.store.builders import item, record

WAIT_MS = 60_000
expect.set_options(timeout=WAIT_MS)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    with staged(tmp_path_factory.mktemp("console")) as ready:
        yield ready
    assert not ready.link.exists()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, playwright.chromium.launch(**launch_options()) as launched:
        yield launched


@pytest.fixture
def stranger(browser, scene):
    """A tab that has not signed in. It must raise no dialog, break no policy, and ask no other server."""
    faults, requests = [], []
    with browser.new_context(base_url=scene.url, viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(WAIT_MS)
        context.on("request", lambda request: requests.append((request.url, request.headers)))
        page = context.new_page()
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        yield page
    assert faults == []
    assert all(url.startswith(f"{scene.url}/") for url, _ in requests)
    assert scene.token not in str(requests)


@pytest.fixture
def page(stranger, scene):
    stranger.goto(scene.link.read_text().strip())
    expect(stranger.get_by_role("heading", name="Overview")).to_be_visible()
    return stranger


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def search(page, text):
    page.keyboard.press("/")
    page.keyboard.type(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def set_hidden(page, hidden):
    """As when another tab comes to the front, or this one returns, which a headless browser cannot do."""
    page.evaluate(
        """hidden => {
            Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
            document.dispatchEvent(new Event("visibilitychange"));
        }""",
        hidden,
    )


def wait_for_text(page, locator, text):
    """A tab that comes back into view asks at once, which saves waiting for its timers."""
    wait(lambda: set_hidden(page, False) or page.wait_for_timeout(250) or text in locator.inner_text())


def test_a_shared_address_needs_the_right_token_and_then_opens(stranger, scene):
    assert stranger.goto("/object?object=widget/kettle").status == 401
    assert "ultraviolet" not in stranger.content()
    stranger.get_by_label("Token").fill("wrong" * 8)
    stranger.keyboard.press("Enter")
    expect(stranger.get_by_role("alert")).to_contain_text("That token is wrong")
    assert stranger.context.cookies() == []
    stranger.get_by_label("Token").fill(scene.token)
    stranger.keyboard.press("Enter")
    expect(region(stranger, "Timeline")).to_contain_text("ultraviolet")
    stranger.get_by_role("button", name="Sign out").click()
    expect(stranger.get_by_label("Token")).to_be_visible()
    assert stranger.goto("/history").status == 401


def test_a_link_with_a_wrong_token_says_so(stranger):
    stranger.goto("/#token=" + "wrong" * 8)
    expect(stranger.get_by_role("alert")).to_contain_text("That token is wrong")


def test_signing_in_leaves_the_token_nowhere_and_admits_no_other_visitor(page, scene):
    assert scene.token not in f"{page.url} {page.content()} {page.context.cookies()}"
    assert page.evaluate("document.cookie") == ""
    assert [scene.run.get(path)[0] for path in ("/", "/api/v1/history", "/healthz")] == [401, 401, 200]


def test_a_failure_is_followed_from_the_overview_to_its_diff(page):
    expect(region(page, "widgets")).to_contain_text("failed")
    region(page, "Failing keys").get_by_role("link", name="has no ultraviolet").click()
    expect(region(page, "Error")).to_contain_text('raise ValueError(f"the paint shop')
    expect(region(page, "Cause")).to_contain_text("by field manager kubectl-edit")
    region(page, "Cause").get_by_role("link", name="Diff").first.click()
    expect(region(page, "Changes").locator("del")).to_contain_text('spec.colour: "blue"')
    expect(region(page, "Changes").locator("ins")).to_contain_text('spec.colour: "ultraviolet"')


def test_the_overview_shows_hot_loops_and_live_shares(page):
    expect(region(page, "Running now")).to_contain_text("widgets 240/240")
    expect(region(page, "Workers")).to_contain_text("100%")
    region(page, "Hot loops").get_by_role("link", name="against a-script").click()
    expect(region(page, "Writes").locator("del")).to_contain_text('data.colour: "pink"')
    expect(region(page, "Cause")).to_contain_text("by field manager a-script")


def test_the_download_replays_with_the_command_shown(page, scene, tmp_path):
    page.goto("/history?object=widget/kettle&with_writes=true&outcome=error")
    page.locator("a.id").click()
    with page.expect_download() as started:
        page.get_by_role("link", name="Download the export").click()
    _, replay, name, *rest = shlex.split(region(page, "Replay").locator("code").first.text_content())
    assert name == started.value.suggested_filename
    started.value.save_as(tmp_path / name)
    result = scene.installation.run(replay, str(tmp_path / name), *rest, env={"DECKLOG_HOME": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    region(page, "Reads").get_by_role("link", name="version").first.click()
    expect(page.locator("pre")).to_contain_text("colour: ultraviolet")


def test_markup_in_names_fields_and_errors_stays_text(page):
    def is_shown_as_text():
        expect(page.get_by_role("main")).to_contain_text(MARKUP)
        assert page.locator("main img, main script").count() == 0

    is_shown_as_text()
    region(page, "Failing keys").get_by_role("link", name="onerror").click()
    is_shown_as_text()
    search(page, "widget/hostile")
    is_shown_as_text()
    search(page, "clusterroles")
    page.get_by_role("link", name=MARKUP).click()
    expect(page).to_have_title(f"ClusterRole {MARKUP} · decklog")
    page.get_by_role("link", name="Diff and cause").click()
    is_shown_as_text()
    assert "\u202e" not in page.content()
    page.goto("/history")
    page.get_by_label("Error contains").fill(MARKUP)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    is_shown_as_text()
    expect(page.get_by_label("Error contains")).to_have_value(MARKUP)


def test_a_timeline_has_children_and_compares_any_two_versions(page):
    search(page, "Widget shop/kettle")
    expect(region(page, "Timeline")).to_contain_text('data.colour: "ultraviolet"')
    page.get_by_role("link", name="Alone").click()
    expect(region(page, "Timeline")).not_to_contain_text("data.colour")
    page.get_by_label("From").select_option(index=2)
    page.get_by_role("button", name="Compare").click()
    expect(region(page, "Changes").locator("ins")).to_contain_text(["spec.colour", "status.colour"])
    search(page, "widget/vase")
    expect(page.get_by_role("heading", level=1)).to_contain_text("deleted")


def test_filters_and_pages_are_in_the_address(page):
    page.goto("/history")
    page.get_by_label("Object", exact=True).fill("widget/lamp")
    page.get_by_role("button", name="Filter").click()
    expect(page).to_have_url("/history?object=widget%2Flamp")
    every = page.locator("a.id").all_text_contents()
    page.goto(page.url + "&limit=5")
    page.get_by_role("link", name="Older").click()
    expect(page.locator("a.id")).to_have_text(every[5:10])


def test_the_tail_adds_matching_reconciles_without_a_reload(page, scene):
    page.goto("/history?error=mauve")
    page.get_by_role("link", name="Follow live").click()
    expect(page.get_by_role("table")).to_contain_text("No reconcile matches yet")
    scene.cluster.apply(widget("bench", "green"), widget("chair", "mauve"))
    expect(page.get_by_role("table")).to_contain_text("shop/chair")
    expect(page.get_by_role("table")).not_to_contain_text(re.compile("shop/bench|No reconcile"))


def test_quota_is_shown_by_tenant_and_namespace(page):
    page.get_by_role("link", name="Quotas").click()
    expect(page.get_by_role("meter", name="5 of 6")).to_be_visible()
    page.get_by_role("link", name="solar").click()
    expect(page.get_by_role("row", name="solar-dev").get_by_role("meter", name="3 of 4")).to_be_visible()
    heights = {point.split(",")[1] for point in page.locator("polyline.used").get_attribute("points").split()}
    assert len(heights) > 1
    page.locator("figure circle").last.click()
    expect(page.get_by_role("main")).to_contain_text("These are its quotas as they were at")
    expect(page.get_by_role("meter", name="5 of 6")).to_be_visible()
    page.get_by_label("As it was at").fill("1d")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("no quota of tenant 'solar' is recorded then")


def test_a_write_to_a_remote_cluster_is_found_by_name_and_shown_with_its_diff(page):
    search(page, "depot")
    page.get_by_role("link", name="ConfigMap default/depot in edge-1").click()
    page.locator("a.id").last.click()
    write = region(page, "Writes").get_by_role("article").filter(has_text="default/depot in edge-1")
    expect(write.locator("ins")).to_contain_text('metadata.labels.colour: "blue"')
    assert "client-key-data" not in page.content()


def test_a_new_link_signs_in_a_tab_whose_session_has_ended(page, scene):
    page.goto("/events")
    set_hidden(page, True)
    page.context.clear_cookies()
    with page.expect_response("/sign-in"):
        page.evaluate("token => { location.hash = `token=${token}` }", scene.token)
    expect(page.get_by_role("heading", name="Events")).to_be_visible()
    assert page.request.get("/history").ok


def children(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    found = [int(child) for task in tasks for child in task.read_text().split()]
    return {child: Path(f"/proc/{child}/cmdline").read_text().replace("\0", " ") for child in found}


def test_every_page_says_so_while_the_recorder_is_paused(page, scene):
    (recorder,) = (pid for pid, command in children(scene.run.pid).items() if " recorder " in command)
    page.goto("/history?live=true")
    os.kill(recorder, signal.SIGSTOP)
    try:
        scene.paint("stool", "red")
        wait_for_text(page, page.locator("#problems"), "history is not reaching this database")
        expect(page.locator("#tail-state")).to_have_text("Nothing is being recorded")
        for address in ("/", "/object?object=widget/stool", "/quotas", "/nowhere"):
            assert "history is not reaching this database" in page.request.get(address).text()
    finally:
        os.kill(recorder, signal.SIGCONT)
    expect(page.get_by_role("table")).to_contain_text("shop/stool")


def test_reconciles_go_on_while_the_console_is_stuck_and_it_comes_back_after_a_crash(page, scene):
    commands = children(scene.run.pid)
    (console,) = (pid for pid, command in commands.items() if " console " in command)
    assert scene.token not in f"{commands} {scene.run.log.read_text()}"
    assert "sqlalchemy" in Path(f"/proc/{console}/maps").read_text()
    assert "sqlalchemy" not in Path(f"/proc/{scene.run.pid}/maps").read_text()
    os.kill(console, signal.SIGSTOP)
    page.evaluate("() => { fetch('/api/v1/history') }")
    scene.paint("stool", "green")
    os.kill(console, signal.SIGKILL)
    scene.cluster.wait(lambda: page.goto("/history").ok)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A console's URL, and what feeds its history."""
    with Database.open(f"sqlite:///{tmp_path_factory.mktemp('large')}/history.db") as database:
        feeder = fill_large(database, time.time() - 700)
        with serving_in_a_thread(database) as url:
            yield url, feeder


@pytest.fixture
def phone(browser, large):
    options = {"base_url": large[0], "viewport": {"width": 360, "height": 740}, "extra_http_headers": BEARER}
    with browser.new_context(**options) as context:
        context.set_default_timeout(WAIT_MS)
        yield context.new_page()


CRAMPED = """() => {
    const all = (css) => [...document.querySelectorAll(css)].filter((each) => each.checkVisibility());
    const lines = (each) => each.offsetHeight / parseFloat(getComputedStyle(each).lineHeight);
    return [
        ...all("html, .card").filter((each) => each.scrollWidth > each.clientWidth),
        ...all(".diff, pre").filter((each) => each.offsetWidth < 240),
        ...all("h1, h2").filter((each) => !each.innerText.includes(" ") && lines(each) > 1.5),
    ].map((each) => each.outerHTML.slice(0, 200));
}"""


def test_every_page_can_be_read_on_a_phone(phone):
    for address in (
        *(
            "/",
            "/keys",
            "/status",
            "/gaps",
            "/find?q=long",
            "/history?limit=5&hot_loops=true",
            "/events?limit=15",
        ),
        *(f"/object?object=widget/{LONG_NAME}", "/diff?object=cm/huge", "/read?id=many&number=1"),
        *("/write?id=huge&number=1", "/quotas", "/tenant?tenant=oil", "/reconcile?id=many"),
    ):
        assert phone.goto(address).ok
        assert (address, phone.evaluate(CRAMPED)) == (address, [])
    expect(region(phone, "Cause")).to_be_in_viewport()


def test_a_live_list_that_was_out_of_sight_catches_up_on_every_row(phone, large):
    phone.goto("/history?live=true&controller=flood")
    set_hidden(phone, True)
    flood = [record(item(f"w{number}"), controller="flood", at=number + 1) for number in range(1100)]
    large[1].history(*flood)
    set_hidden(phone, False)
    expect(phone.locator("tr[data-id]")).to_have_count(len(flood))
    assert phone.locator("tr[data-id]").evaluate_all("rows => rows.map((row) => row.dataset.id)") == [
        each.id for each in reversed(flood)
    ]
    expect(phone.get_by_text("leaves out older rows")).to_be_hidden()


def test_the_overview_refreshes_under_a_focused_link_and_says_when_it_does_not(phone, large):
    def fail(name):
        large[1].history(record(item(name), at=time.time(), **FAILED))

    phone.goto("/")
    failing, state = region(phone, "Failing keys"), phone.locator("#refresh-state")
    failing.get_by_role("link", name="Show all").focus()
    fail("first")
    wait_for_text(phone, failing, "shop/first")
    expect(failing.get_by_role("link", name="Show all")).to_be_focused()
    failing.get_by_role("heading").select_text()
    expect(state).to_have_text("Paused while text is selected")
    fail("second")
    phone.evaluate("getSelection().removeAllRanges()")
    wait_for_text(phone, failing, "shop/second")
    expect(state).to_be_hidden()
    phone.context.set_offline(True)
    wait_for_text(phone, state, "Out of date: the console does not answer")
