"""Sign-in with OIDC, against the `oidc-provider` package."""

import re
import subprocess
import sys

import pytest

from gemini_bridge.config import load_settings
from gemini_bridge.core.errors import ApiError, ConfigError
from gemini_bridge.team.members import change_log
from gemini_bridge.team.members.identities import GOOGLE_ISSUER, read_identity
from tests.support.bridge import ADMIN_KEY, find_free_port, wait_until
from tests.support.page_client import PageClient, get_displayed_key, get_page_text
from tests.web.admin.test_page_in_chromium import PHONE, assert_phone_layout

ENTRA_CLAIMS = {"tid": "tenant", "oid": "object", "email_verified": None}


@pytest.fixture
def worker(start_worker, provider):
    return start_worker(**provider.build_settings())


@pytest.fixture
def sign_in(worker, provider):
    """`sign_in(subject, email, **claims)` returns a client whose `result` is the callback's."""

    def run_flow(subject, email, next_url="/", **claims):
        provider.set_claims(subject, email, **claims)
        client = worker.app.test_client()
        started = client.get("/login/oidc", query_string={"next": next_url})
        result = client.get(provider.fetch_callback_url(started.location, subject))
        cookies = [
            each for each in result.headers.getlist("Set-Cookie") if "bridge-oidc" not in each
        ]
        page_client = PageClient(worker, cookie=cookies[0].partition(";")[0] if cookies else "a=b")
        page_client.result = result
        return page_client

    return run_flow


def list_members(worker):
    return {each["name"]: each for each in worker.admin("GET", "members").json["members"]}


@pytest.mark.system
def test_sign_in_in_chromium(start_bridge, store_settings, browser, provider):
    bridge = start_bridge(WEB_CONCURRENCY=2, **store_settings, **provider.build_settings())

    def sign_in_as(subject, email, **claims):
        provider.set_claims(subject, email, **claims)
        browser.follow_link("#oidc")
        browser.tab_to("[name=subject]")
        browser.type_text(subject)
        browser.follow_link("[name=subject]")

    browser.open(bridge.url, PHONE)
    sign_in_as("outsider", "alex@example.net")
    assert "may not sign in" in browser.get_text("#problem")
    assert_phone_layout(browser)
    sign_in_as("unverified", "alex@example.com", email_verified=False)
    assert "has not verified" in browser.get_text("#problem")
    assert bridge.request("GET", "/admin/members").json() == {"members": []}

    sign_in_as("alex", "alex@example.com")
    assert_phone_layout(browser)
    assert browser.get_text("nav").split() == ["Status", "Requests", "Costs", "Key"]
    browser.follow_link("#create button")
    key = browser.get_text("#key")
    assert key in browser.get_text("#connect")
    wait_until(lambda: bridge.generate(key=key).ok)

    browser.follow_link(".session button")
    events = (each for each in browser.events if each.get("method") == "Network.requestWillBeSent")
    urls = [each["params"]["request"]["url"] for each in events]
    callback = [url for url in urls if url.startswith(f"{bridge.url}/login/oidc/callback")][-1]
    browser.open(callback, PHONE)
    assert "already used" in browser.get_text("#problem")
    browser.open(f"{bridge.url}/members", PHONE)
    sign_in_as("boss", "boss@example.com")
    assert "alex@example.com" in browser.get_text("table")
    assert_phone_layout(browser)
    assert re.search(r"code=([^&]+)", callback)[1] not in bridge.log


def test_a_person_joins_the_default_group_and_manages_only_their_own_key(worker, sign_in):
    worker.add_group("default", member_daily_requests=2)
    client = sign_in("alex", "Alex@Example.com")
    assert client.result.location == "/key"
    assert client.get("/members").status_code == 403
    form = client.get("/key")
    first = get_displayed_key(client.submit_form(form, "/key"))
    assert client.submit_form(form, "/key").status_code == 409
    assert client.submit_form(client.get("/key"), "/key", token="wrong").status_code == 403
    worker.clock.sleep(1)
    assert worker.collect_statuses(first, 1) == [200]
    assert PageClient(worker, first).get("/key").status_code == 403

    second = get_displayed_key(client.submit_form(client.get("/key"), "/key"))
    worker.clock.sleep(1)
    assert worker.collect_statuses(second, 2) + worker.collect_statuses(first, 1) == [200, 429, 401]
    assert client.get().status_code == 200
    assert sign_in("alex", "alex@example.com").result.location == "/"
    changes = worker.admin("GET", "changes").json["changes"]
    assert [(each["author"], each["action"]) for each in changes] == [
        ("alex@example.com", action) for action in ("rotate", "rotate", "add")
    ]


def test_an_identity_is_not_a_key(worker, sign_in):
    sign_in("alex", "alex@example.com")
    [entry] = worker.member_repository.list_entries()
    for key in (entry.identity, entry.session_subject, entry.digest, ""):
        assert worker.generate(key).status_code == 401


def test_an_identity_never_takes_over_a_member_by_name_or_address(worker, sign_in):
    key = worker.add("alex@example.com", admin=True)
    first = sign_in("first", "alex@example.com")
    assert first.get("/members").status_code == 403
    first.submit_form(first.get("/key"), "/key")
    sign_in("first", "renamed@example.org")
    sign_in("second", "alex@example.com")
    emails = {
        name: each["oidc"] and each["oidc"]["email"] for name, each in list_members(worker).items()
    }
    assert emails == {
        "alex@example.com": None,
        "alex@example.com (2)": "renamed@example.org",
        "alex@example.com (3)": "alex@example.com",
    }
    assert worker.collect_statuses(key, 1) == [200]


def test_a_revoked_person_stays_out_until_readmitted(worker, sign_in, run):
    client = sign_in("alex", "alex@example.com")
    old_id = list_members(worker)["alex@example.com"]["id"]
    worker.admin("DELETE", "members/alex@example.com")
    wait_until(lambda: "your access was revoked" in client.get().text)
    for subject, email in (
        ("alex", "alex@example.com"),
        ("alex", "new@example.com"),
        ("new", "alex@example.com"),
    ):
        result = sign_in(subject, email).result
        assert (result.status_code, "was revoked" in result.text) == (403, True)
    assert list_members(worker) == {}
    assert "alex@example.com" in run("keys", "list").stderr

    assert run("keys", "readmit", "other@example.com").exit_code == 1
    admin = PageClient(worker)
    assert admin.submit_form(admin.get("/members"), "/members/readmit").status_code == 200
    assert sign_in("alex", "alex@example.com").get().status_code == 200
    assert list_members(worker)["alex@example.com"]["id"] != old_id
    assert "your access was revoked" in client.get("/key").text


def test_rights_and_sessions_follow_the_settings(worker, start_worker, sign_in, provider):
    boss = sign_in("boss", "boss@example.com", next_url="/members")
    assert boss.result.location == "/members"
    boss.submit_form(boss.get("/members"), "/groups/add", name="lab")
    assert worker.admin("GET", "changes").json["changes"][0]["author"] == "boss@example.com"
    notes = worker.admin("PATCH", "members/boss@example.com", json={"admin": False}).json["notes"]
    assert "remains an admin" in notes[0]

    for settings, expected_status in (
        (provider.build_settings(), 200),
        (provider.build_settings(BRIDGE_OIDC_ADMINS=None), 403),
        (provider.build_settings(BRIDGE_OIDC_ADMINS=None, BRIDGE_OIDC_DOMAINS="example.org"), 401),
        ({}, 401),
    ):
        restarted = PageClient(start_worker(**settings), cookie=boss.cookie)
        assert restarted.get("/members").status_code == expected_status
    assert PageClient(worker, ADMIN_KEY).get("/members").status_code == 200


def test_rotating_ones_own_key_cannot_evict_an_admins_changes(worker, sign_in, monkeypatch):
    monkeypatch.setattr(change_log, "MAX_CHANGES", 2)
    worker.admin("POST", "members", json={"name": "job"})
    client = sign_in("alex", "alex@example.com")
    for _ in range(3):
        client.submit_form(client.get("/key"), "/key")
    changes = worker.admin("GET", "changes").json["changes"]
    assert [each["action"] for each in changes] == ["rotate", "rotate", "add"]


def test_a_callback_works_once_and_only_in_the_browser_that_began_it(worker, provider):
    provider.set_claims("alex", "alex@example.com")

    def start_flow(subject, nonce_prefix=""):
        client = PageClient(worker, cookie="a=b")
        url = client.get("/login/oidc").location
        assert "code_challenge_method=S256" in url
        return client.cookie.replace(
            "nonce=", f"nonce={nonce_prefix}"
        ), provider.fetch_callback_url(url, subject)

    def send_callback(cookie, url):
        return PageClient(worker, cookie=cookie).get(url).status_code

    (cookie, url), (other_cookie, other_url) = start_flow("alex"), start_flow("alex")
    assert [send_callback(each, url) for each in ("a=b", other_cookie)] == [400, 400]
    # The state matches, but the code belongs to another flow's PKCE verifier.
    code = re.search(r"code=[^&]+", other_url)[0]
    assert send_callback(cookie, re.sub(r"code=[^&]+", code, url)) == 401
    assert send_callback(*start_flow("alex", nonce_prefix="x")) == 401
    assert [send_callback(cookie, url) for _ in range(2)] == [303, 401]
    assert send_callback(*start_flow("")) == 401


def test_the_next_url_stays_on_the_bridge(sign_in):
    assert sign_in("alex", "alex@example.com", "//example.net/").result.location == "/"


@pytest.mark.parametrize(
    ("issuer", "claims", "expected_email"),
    [
        (None, {}, "alex@example.com"),
        (None, {"email_verified": "true"}, "alex@example.com"),
        (None, {"email_verified": "false"}, None),
        (None, {"email_verified": None}, None),
        (None, {"email": None}, None),
        (None, {"email": "alex@sub.example.com"}, None),
        (None, {"email": "alex@example.com.example.net"}, None),
        (None, {"email": "alex@example.net@example.com"}, None),
        (None, {"email": "\N{KELVIN SIGN}im@example.com"}, None),
        (None, {"hd": "example.net"}, None),
        (GOOGLE_ISSUER, {"hd": "example.com"}, "alex@example.com"),
        (GOOGLE_ISSUER, {}, None),
        (None, ENTRA_CLAIMS, None),
        (None, ENTRA_CLAIMS | {"preferred_username": "kim@example.com"}, "kim@example.com"),
        (None, ENTRA_CLAIMS | {"preferred_username": "guest@example.net"}, None),
        (None, ENTRA_CLAIMS | {"xms_edov": True}, "alex@example.com"),
        (None, ENTRA_CLAIMS | {"xms_edov": True, "email_verified": False}, None),
    ],
)
def test_claims_decide_who_may_enter(provider, issuer, claims, expected_email):
    settings = provider.build_settings(BRIDGE_OIDC_ISSUER=issuer or provider.issuer)
    claims = {"sub": "1", "email": "alex@example.com", "email_verified": True} | claims
    try:
        present = {name: value for name, value in claims.items() if value is not None}
        email = read_identity(present, load_settings(environ=settings).oidc).email
    except ApiError:
        email = None
    assert email == expected_email


def test_entra_identifies_a_person_by_tenant_and_object_id(worker, sign_in):
    for subject in ("first", "second"):
        sign_in(subject, None, preferred_username="kim@example.com", **ENTRA_CLAIMS)
    assert list(list_members(worker)) == ["kim@example.com"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DOMAINS", None),
        ("DOMAINS", "*"),
        ("DOMAINS", ","),
        ("CLIENT_SECRET", None),
        ("ISSUER", "http://sso.example.com"),
        ("ISSUER", "http://localhost.example.com"),
        ("ISSUER", "https://login.microsoftonline.com/common/v2.0"),
        ("ADMINS", "boss@example.net"),
        ("GROUP", "none"),
    ],
)
def test_invalid_settings_prevent_the_start(start_worker, provider, name, value):
    with pytest.raises(ConfigError, match=f"BRIDGE_OIDC_{name}"):
        start_worker(**provider.build_settings(**{f"BRIDGE_OIDC_{name}": value}))


def test_keys_work_while_the_provider_is_down(start_worker, provider):
    issuer = f"http://127.0.0.1:{find_free_port()}"
    client = PageClient(start_worker(**provider.build_settings(BRIDGE_OIDC_ISSUER=issuer)))
    page = client.get("/login/oidc")
    assert (page.status_code, "no valid response" in get_page_text(page)) == (502, True)
    assert client.get("/members").status_code == 200


def test_authlib_is_not_imported_without_oidc(environment):
    script = (
        "import sys; from gemini_bridge.web.app import create_app\n"
        "status = create_app().test_client().get('/login/oidc', buffered=True).status_code\n"
        "print(status, sys.modules.keys() & {'authlib', 'joserfc'})"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment(), capture_output=True, text=True
    )
    assert result.stdout == "404 set()\n", result.stderr
