"""Fixtures for modules whose `servers` fixture provides (bridge, upstream, SDK client)."""

import pytest


@pytest.fixture
def upstream(servers):
    return servers[1].reset()


@pytest.fixture
def client(servers, upstream):
    return servers[2]
