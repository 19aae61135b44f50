"""The page in a real browser, by keyboard alone, through gunicorn with two workers."""

import contextlib
import threading

import pytest

from tests.support.bridge import ADMIN_KEY, wait_until
from tests.support.clocks import FastClock
from tests.support.gemini import RPM_ID, build_quota_error
from tests.support.nginx import Nginx
from tests.support.router import HerokuRouter

pytestmark = pytest.mark.system

MEMBER = '<img src=x onerror="window.hacked=1">'
GOOGLES_NAME = "<script>window.hacked=2</script>"
ROUTED_NAME = "<svg onload='window.hacked=3'>"
ROUTE = f'[[routes]]\nmatch = "routed"\nto = ["gemini/{ROUTED_NAME}"]'
PHONE = 340
SMALL_CONTROLS = """[...document.querySelectorAll(
    'button, .button, nav a, select, summary, label > input')]
    .filter(each => each.checkVisibility() && each.offsetHeight < 44).map(each => each.outerHTML)"""


def assert_phone_layout(browser):
    assert browser.run("document.documentElement.scrollWidth") <= PHONE
    assert browser.run(SMALL_CONTROLS) == []
    assert browser.run("document.querySelectorAll('main :is(img, script, svg)').length") == 0
    assert browser.run("window.hacked") is None


def refresh_until(browser, expected_text):
    wait_until(lambda: browser.run("refreshPage()") or expected_text in browser.get_text())


@contextlib.contextmanager
def start_proxy(bridge, directory, on_heroku):
    if on_heroku:
        with HerokuRouter(bridge.url) as router:
            yield router.url
    else:
        with contextlib.ExitStack() as stack:
            nginx = Nginx(directory, bridge.url, prefix="/gemini")
            stack.callback(nginx.stop)
            yield nginx.url


def test_admin_manages_the_team_from_a_phone(start_bridge, store_settings, browser, tmp_path):
    """Start nginx with TLS and a path prefix, or the fake Heroku router if `on_heroku`."""
    bridge = start_bridge(WEB_CONCURRENCY=2, **store_settings)
    with start_proxy(bridge, tmp_path, on_heroku=bool(store_settings)) as url:
        browser.open(f"{url}/members", PHONE)
        browser.sign_in("gb-wrong")
        assert "does not know this key" in browser.get_text("#problem")
        assert_phone_layout(browser)
        browser.sign_in(ADMIN_KEY)
        assert browser.run("document.cookie") == ""

        browser.tab_to("[name=name]")
        browser.type_text(MEMBER)
        browser.follow_link("[name=name]")
        key = browser.get_text("#key")
        assert_phone_layout(browser)
        browser.reload_page()
        assert MEMBER in browser.get_text("table")
        assert key not in browser.get_text()
        assert_phone_layout(browser)
        call = wait_until(lambda: bridge.generate(key=key)).headers["X-Request-Id"]

        browser.follow_link("nav [href$=calls]")
        browser.tab_to("[name=id]")
        browser.type_text(call)
        browser.follow_link("[name=id]")
        refresh_until(browser, "Attempt 1")
        assert_phone_layout(browser)
        browser.follow_link("form .button")
        browser.tab_to("summary")
        browser.press_keys("Enter")
        bridge.generate(model="a-later-call")
        refresh_until(browser, "a-later-call")
        assert call in browser.get_text("details ~ details[open]:focus-within")
        browser.follow_link("nav [href$=costs]")
        refresh_until(browser, MEMBER)
        assert_phone_layout(browser)
        assert "cost_usd" in browser.run("fetch(csv.href).then(answer => answer.text())")

        browser.follow_link("nav [href$=members]")
        browser.follow_link("table a")
        browser.tab_to("[name=daily_requests]")
        browser.type_text("1")
        browser.follow_link("[name=daily_requests]")
        assert "1 request a day" in browser.get_text("table")
        for action in ("rotate", "revoke"):
            browser.follow_link("nav [href$=members]")
            browser.follow_link("table a")
            browser.tab_to(f"#{action} summary")
            browser.press_keys("Enter")
            assert_phone_layout(browser)
            browser.follow_link(f"#{action} button")
            wait_until(lambda: bridge.generate(key=key).status_code == 401)  # noqa: B023
            key = browser.get_text("#key")

        browser.follow_link("header button")
        browser.open(f"{url}/")
        assert browser.get_text("h1") == "Sign in with your key"


def test_open_tab_stays_current(start_bridge, gemini, browser):
    # This clock starts on the hour, so the chart does not advance during the test.
    bridge = start_bridge(ROUTE, FastClock(1), WEB_CONCURRENCY=2)
    admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
    key, other = (
        bridge.request("POST", "/admin/members", None, admin, json={"name": name}).json()["key"]
        for name in (MEMBER, "b" * 64)
    )
    gemini.script.append(lambda request: gemini.generate(request, "routed", streamed=False))
    wait_until(lambda: bridge.generate(model="routed", key=key))
    wait_until(lambda: bridge.generate(model="<b>bold", key=other).status_code == 400)
    gemini.script.append(build_quota_error(RPM_ID, 1, 100, GOOGLES_NAME))
    waiter = threading.Thread(target=bridge.generate, kwargs={"key": key})
    waiter.start()

    browser.open(bridge.url, PHONE)
    browser.sign_in(other)
    refresh_until(browser, "Another member")
    assert MEMBER not in browser.get_text()
    bridge.request("DELETE", f"/admin/members/{'b' * 64}", None, admin)
    # The page refreshes on its own timer.
    wait_until(lambda: "your key was revoked" in browser.get_text("#problem"), 30)

    browser.sign_in(ADMIN_KEY)
    browser.events.clear()
    browser.reload_page()
    for expected_text in (MEMBER, ROUTED_NAME, "(other) counts"):
        refresh_until(browser, expected_text)
    assert GOOGLES_NAME not in browser.get_text()
    assert_phone_layout(browser)

    browser.tab_to(".chart li")
    browser.press_keys("ArrowLeft", "ArrowLeft", "ArrowRight")
    browser.run("getSelection().selectAllChildren(document.querySelector('#day h2'))")
    bridge.request("POST", "/admin/members", None, admin, json={"name": "newcomer"})
    refresh_until(browser, "newcomer")
    assert "requests" in browser.get_text(".chart li:nth-child(23):focus")
    assert browser.run("getSelection().toString()") == "The last 24 hours"

    events = [(event["method"], event["params"]) for event in browser.events]
    assert not [e for name, e in events if name == "Runtime.exceptionThrown"]
    logged = [e["entry"] for name, e in events if name == "Log.entryAdded"]
    assert not [entry for entry in logged if entry["level"] in ("warning", "error")]
    requested_urls = [
        e["request"]["url"] for name, e in events if name == "Network.requestWillBeSent"
    ]
    assert requested_urls
    assert all(url.startswith(("data:", bridge.url)) for url in requested_urls)

    bridge.stop()
    browser.run("scrollTo(0, 9999); refreshPage()")
    assert "not answering" in browser.run("document.elementFromPoint(100, 10).innerText")
    waiter.join()
