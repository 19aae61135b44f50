import pytest

from tests.support.browser import Browser
from tests.support.oidc_provider import OidcProvider


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser")) as started:
        yield started


@pytest.fixture(scope="session")
def provider(tmp_path_factory):
    started = OidcProvider(tmp_path_factory.mktemp("provider"))
    yield started
    started.stop()
