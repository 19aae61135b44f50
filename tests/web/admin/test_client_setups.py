"""The set-ups on the page, and the error for an unknown key."""

import re

import pytest

from tests.support.bridge import MODEL, wait_until
from tests.support.page_client import PageClient, get_displayed_key, get_page_text

LOCAL = '[backends.local]\nkind = "openai"\nbase_url = "http://127.0.0.1:11434/v1"\n'


def build_route(match, target):
    return f'[[routes]]\nmatch = "{match}"\nto = ["{target}"]\n'


def get_setup_model(page):
    return re.search(r"ANTHROPIC_MODEL=(\S+)", page.text)[1]


@pytest.mark.parametrize(
    ("config", "patterns", "expected"),
    [
        ("", (), "gemini-flash-latest"),
        ("", ("gemini-*-flash",), MODEL),
        ("", ("gemini-embedding-001", "gemini-3-flash-preview"), "gemini-3-flash-preview"),
        (build_route("fast", f"gemini/{MODEL}"), ("f*",), "fast"),
        (build_route("team-*", f"gemini/{MODEL}"), ("team-*",), "team-default"),
        (LOCAL + build_route("*-latest", "local"), (), MODEL),
    ],
)
def test_the_setups_name_a_model_that_the_member_can_call(start_worker, config, patterns, expected):
    worker = start_worker(config)
    key = worker.add("laptop", models=patterns)
    assert get_setup_model(worker.get_page(key)) == expected
    assert worker.generate(key, expected).status_code == 200


def test_a_model_that_has_answered_is_preferred_to_the_built_in_names(worker, gemini):
    key = worker.add("laptop", models=("gemini-*-flash",))
    gemini.script.append(lambda request: gemini.generate(request, MODEL, streamed=False))
    worker.generate(model="gemini-9-flash")
    assert get_setup_model(worker.get_page(key)) == "gemini-9-flash"
    # That model has no price, so a member with a budget cannot call it.
    budgeted_key = worker.add("job", models=("gemini-*-flash",), monthly_budget=5)
    assert get_setup_model(worker.get_page(budgeted_key)) == MODEL


def test_the_setups_say_when_no_model_is_known(worker):
    page = worker.get_page(worker.add("indexer", models=("gemini-embedding-*",)))
    assert get_setup_model(page) == "MODEL"
    assert "knows no text model that this key can call" in get_page_text(page)


def test_a_new_key_comes_with_setups_that_contain_it(worker):
    admin = PageClient(worker)
    page = admin.submit_form(
        admin.get("/members"), "/members/add", name="job", models="gemini-*-flash"
    )
    assert f"ANTHROPIC_AUTH_TOKEN={get_displayed_key(page)}\n" in page.text
    assert get_setup_model(page) == MODEL
    assert "YOUR_KEY" not in get_page_text(page)


def test_the_error_for_an_unknown_key_names_the_likely_cause(worker):
    revoked_key = worker.add("laptop")
    worker.member_repository.revoke_key("laptop")
    wait_until(lambda: worker.generate(revoked_key).status_code == 401)
    for key, expected in {
        revoked_key: "may have been revoked",
        "AIzaSyMadeUp": "looks like a Google key",
        "sk-ant-made-up": "another vendor's key",
        "YOUR_KEY": "Replace YOUR_KEY",
    }.items():
        message = worker.generate(key).json["error"]["message"]
        assert expected in message
        assert ("Google" in message) == key.startswith("AIza")
        assert message in get_page_text(PageClient(worker, key).signed_in)


def test_the_sign_in_form_names_both_sources_of_the_admins_key(worker):
    hint = get_page_text(worker.request("GET", "/sign-in"), "small")
    assert "BRIDGE_API_KEY" in hint
    assert "admin.key" in hint


def test_a_setup_avoids_deprecated_models(worker):
    for pattern, expected in (
        ("gemini-3.1-*", "gemini-3.1-pro-preview"),
        ("gemini-2.5-*", "gemini-2.5-flash-lite"),
    ):
        key = worker.add(expected, models=(pattern,))
        assert get_setup_model(worker.get_page(key)) == expected
