"""What the page keeps through refreshes and failures, and its legibility, on a simulated clock."""

import subprocess
import threading

import pytest
from werkzeug.serving import make_server

from gemini_bridge.core.member import Member
from gemini_bridge.store import StoreError
from gemini_bridge.team.usage import calendar
from tests.support.bridge import ADMIN_KEY, wait_until
from tests.support.gemini import build_error, build_key_error
from tests.support.usage import fill_store

pytestmark = pytest.mark.system

# The numbers, dates and amounts that are laid out over more than one line.
SPLIT_NUMBERS = r"""{
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  const split = [], range = new Range();
  while (walker.nextNode()) {
    const node = walker.currentNode;
    if (node.parentElement.closest("code, pre")) continue;
    for (const match of node.data.matchAll(/(?<![\w-])\$?\d[\d,.:-]*\d/g)) {
      range.setStart(node, match.index);
      range.setEnd(node, match.index + match[0].length);
      const tops = new Set([...range.getClientRects()].map((box) => box.top));
      if (tops.size > 1) split.push(match[0]);
    }
  }
  split
}"""
# The elements whose text has a WCAG contrast ratio under 4.5, with that ratio.
LOW_CONTRAST_TEXTS = """{
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const getLuminance = (colors) => {
    for (const color of colors) { canvas.fillStyle = color; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  [...document.querySelectorAll("body *")].flatMap((element) => {
    const hasText = [...element.childNodes].some((node) => node.data?.trim());
    if (!hasText || !element.checkVisibility()) return [];
    const layers = [];
    for (let each = element; each; each = each.parentElement) {
      layers.unshift(getComputedStyle(each).backgroundColor);
    }
    const pair = [getLuminance(layers), getLuminance([getComputedStyle(element).color])];
    const ratio = Math.max(...pair) / Math.min(...pair);
    return ratio < 4.5 ? [`${element.outerHTML.slice(0, 60)}: ${ratio.toFixed(2)}`] : [];
  })
}"""


@pytest.fixture
def open_page(worker, browser):
    """Return a function that opens a path of `worker` in `browser`, signed in as the admin."""
    server = make_server("127.0.0.1", 0, worker.app, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    url = f"http://127.0.0.1:{server.port}"
    browser.open(f"{url}/sign-in")
    browser.sign_in(ADMIN_KEY)

    def open_path(path, *screen, **options):
        flush_usage(worker)
        browser.open(url + path, *screen, **options)

    yield open_path
    browser.set_offline(False)
    browser.set_time_zone("")
    browser.open("about:blank")
    server.shutdown()
    thread.join()


def flush_usage(worker):
    worker.service.team.usage.flush()
    worker.service.team.recent.flush()


def refresh_page(worker, browser):
    flush_usage(worker)
    browser.run("refreshPage()")


def type_fields(browser, **texts):
    for name, text in texts.items():
        browser.tab_to(f"label > [name={name}]")
        browser.type_text(text)


def get_field_values(browser, *names):
    return {
        name: browser.run(f"document.querySelector('label > [name={name}]').value")
        for name in names
    }


def test_focus_and_selection_stay_with_a_member_whose_row_moves(worker, browser, open_page):
    keys = {name: worker.add(name) for name in ("first", "second", "third")}
    for count, name in enumerate(reversed(keys), 1):
        worker.collect_statuses(keys[name], count)
    names = "[...document.querySelectorAll('#members tbody th')].map(each => each.innerText)"
    open_page("/costs")
    browser.tab_to("[href$=third]")
    for overtaker, count, expected in (
        ("third", 3, ["third", "first", "second"]),
        ("second", 3, ["second", "third", "first"]),
    ):
        worker.collect_statuses(keys[overtaker], count)
        refresh_page(worker, browser)
        assert browser.run(names) == expected
        assert browser.run("document.activeElement.innerText") == "third"

    open_page("/")
    browser.run("getSelection().selectAllChildren(document.querySelector('[data-key=first] th'))")
    worker.collect_statuses(keys["first"], 5)
    refresh_page(worker, browser)
    assert browser.get_text("#use tbody th") == "first"
    assert browser.run("getSelection().toString().trim()") == "first"


def test_focus_stays_with_its_hour_when_the_chart_advances(worker, browser, open_page):
    worker.collect_statuses(ADMIN_KEY, 3)
    open_page("/")
    browser.tab_to(".chart li")
    worker.clock.sleep(3600)
    refresh_page(worker, browser)
    assert "3 requests" in browser.get_text(".chart li:nth-child(23):focus")
    assert browser.run("document.querySelectorAll('.chart [tabindex=\"0\"]').length") == 1


def test_an_open_request_keeps_its_position_until_it_is_closed(
    worker, browser, open_page, monkeypatch
):
    monkeypatch.setattr("gemini_bridge.web.admin.page.request_log.PAGE_SIZE", 20)
    row = f"#call-{worker.generate().headers['X-Request-Id']}"
    get_top = f"document.querySelector('{row}').getBoundingClientRect().top"
    open_page("/calls", 1200, 500)
    browser.tab_to("summary")
    browser.press_keys("Enter")
    expected_top = browser.run(get_top)
    for _ in range(3):
        worker.clock.sleep(1)
        worker.collect_statuses(ADMIN_KEY, 12)
        refresh_page(worker, browser)
        assert browser.run(get_top) == pytest.approx(expected_top, abs=1)
        assert "Attempt 1" in browser.get_text(f"{row}:focus-within")

    browser.press_keys("Enter")
    browser.tab_to("#older")
    refresh_page(worker, browser)
    assert browser.run("document.querySelectorAll('details').length") == 20
    browser.follow_link("#older")
    assert browser.run("document.querySelectorAll('details').length") == 17


def test_the_costs_view_has_one_period(worker, browser, open_page):
    def get_periods():
        return [
            browser.get_text("h1"),
            browser.get_text(".stats > :nth-child(2) dd"),
            *browser.run("[...document.querySelectorAll('[name=period]')].map(e => e.value)"),
            browser.run("csv.search"),
        ]

    january = ["Costs in January 2027", "2", "2027-01", "", "?period=2027-01"]
    worker.clock.time = calendar.get_month_end(worker.clock.now()) - 60
    browser.follow_link("header button")
    browser.sign_in(ADMIN_KEY)
    worker.collect_statuses(ADMIN_KEY, 2)
    open_page("/costs")
    worker.clock.sleep(120)
    worker.generate()
    refresh_page(worker, browser)
    assert get_periods() == january

    browser.reload_page()
    assert get_periods() == ["Costs in February 2027", "1", "2027-02", "", "?period=2027-02"]
    browser.tab_to("select")
    browser.press_keys("ArrowDown")
    wait_until(lambda: get_periods() == january)
    assert browser.run("[document.activeElement.tagName, location.search]") == [
        "SELECT",
        "?period=2027-01",
    ]

    browser.tab_to("[type=date]")
    browser.run(
        "document.activeElement.value = '2027-02-01';"
        "document.activeElement.dispatchEvent(new Event('change', {bubbles: true}))"
    )
    day = ["Costs on 2027-02-01", "1", "2027-02", "2027-02-01", "?period=2027-02-01"]
    wait_until(lambda: get_periods() == day)


def test_a_form_keeps_its_values_through_every_failure(worker, browser, open_page, monkeypatch):
    def fail_update(*arguments):
        raise StoreError("The disk is full.")

    def submit_and_expect(message):
        browser.tab_to("#limits button")
        browser.press_keys("Enter")
        wait_until(lambda: message in browser.get_text(".form-error"))
        assert get_field_values(browser, *typed) == typed

    worker.add("laptop")
    typed = {"daily_requests": "40", "monthly_budget": "7.5"}
    open_page("/members?name=laptop", 320)
    type_fields(browser, **typed)

    browser.set_offline(True)
    submit_and_expect("The bridge did not answer")
    browser.set_offline(False)
    with monkeypatch.context() as patch:
        patch.setattr(worker.store, "update", fail_update)
        submit_and_expect("The store is failing")
    worker.member_repository.rotate_key("laptop", worker.clock.now())
    submit_and_expect("The key was replaced")
    assert browser.run("document.activeElement.innerText") == "Save"

    browser.follow_link("#limits button")
    assert "$7.50 a month · 40 requests a day" in browser.get_text("table")
    assert browser.run("location.pathname + location.search") == "/members"


def test_every_invalid_field_is_marked_at_once(worker, browser, open_page):
    worker.add("laptop")
    typed = {"name": "Laptop", "expires": "2020-01-01", "models": "flash", "daily_tokens": "lots"}
    open_page("/members")
    browser.tab_to("#add summary")
    browser.press_keys("Enter")
    type_fields(browser, **typed, monthly_budget="5")
    browser.follow_link("#add button")
    marked = browser.run("[...document.querySelectorAll('[aria-invalid]')].map(each => each.name)")
    assert marked == list(typed)
    assert browser.run("document.activeElement.name") == "name"
    assert get_field_values(browser, *typed, "monthly_budget") == typed | {"monthly_budget": "5"}


def test_an_expiry_is_shown_as_typed_with_its_zone(worker, browser, open_page):
    for name, expires in (("by-day", "2027-03-31"), ("by-time", "2027-03-31T18:00Z")):
        worker.admin("POST", "members", json={"name": name, "expires": expires})
    browser.set_time_zone("America/New_York")
    open_page("/members")
    assert "through 2027-03-31, Pacific time" in browser.get_text("tbody tr")
    assert browser.get_text("tbody tr + tr .text").endswith("14:00 EDT")
    browser.follow_link("table a")
    assert get_field_values(browser, "expires") == {"expires": "2027-03-31"}


@pytest.mark.parametrize("key", ["gb-plain_key-1", """a'b"$c`d!$&e"""])
def test_copy_needs_the_key_and_includes_it(browser, open_page, key):
    def copy_snippet(client):
        browser.run(f"copied = null; document.querySelector('#client-{client}').click()")
        browser.tab_to(f"#client-{client} + label + div button")
        browser.press_keys("Enter")
        return browser.run("copied")

    def run_shell(script):
        return subprocess.check_output(["sh", "-c", script], text=True).splitlines()

    open_page("/")
    browser.run("addEventListener('copy', () => copied = getSelection().toString())")
    assert copy_snippet("codex") is None
    assert browser.run("document.activeElement.id") == "key-input"
    browser.type_text(f" {key}")
    assert run_shell(copy_snippet("codex") + '\nprintf %s "$BRIDGE_KEY"') == [key]
    print_arguments = "curl() { printf '%s\\n' \"$@\"; }\n"
    assert f"x-goog-api-key: {key}" in run_shell(print_arguments + copy_snippet("curl"))


def test_numbers_do_not_wrap_and_text_has_contrast(worker, browser, open_page, gemini):
    limits = {"daily_tokens": 123_456_789_012, "monthly_budget": 1_234_567.5}
    members = [Member("a-large-job", batch=True, **limits), Member("old", expires=1_700_006_400)]
    members += [Member(f"member-{index}") for index in range(12)]
    fill_store(worker.store, worker.clock.now(), members, days=15)
    gemini.script += [gemini.build_default_response, build_error(400), build_key_error(gemini.key)]
    worker.collect_statuses(ADMIN_KEY, 3)
    problems = {}
    for path in ("/?days=30", "/calls", "/costs", "/members", "/members?name=a-large-job"):
        for scheme in ("light", "dark"):
            open_page(path, 320, scheme=scheme)
            browser.run("document.querySelectorAll('details').forEach(each => each.open = true)")
            assert browser.run("document.documentElement.scrollWidth") == 320
            if found := browser.run(SPLIT_NUMBERS) + browser.run(LOW_CONTRAST_TEXTS):
                problems[path, scheme] = found
    assert problems == {}
    open_page("/members", 320)
    assert browser.run("document.querySelector('.listing').offsetWidth") < 320 - 2 * 14
