"""On Vertex AI, a cost follows the served tier and the location."""

import pytest

from gemini_bridge.config import load_settings
from gemini_bridge.core.context import Attempt
from gemini_bridge.core.usage import Usage
from gemini_bridge.team.pricing.prices import Prices
from tests.support.bridge import MODEL
from tests.support.clocks import START_TIME
from tests.support.engine_requests import expect_success
from tests.support.gemini import HELLO

VENDORS = '[backends.gemini]\n[backends.anthropic]\nkind = "anthropic"'


@pytest.mark.parametrize(
    ("model", "vendor", "surcharge"),
    [
        (MODEL, "gemini", 1.1),
        ("gemini-3.1-flash-lite", "gemini", 1.1),
        ("gemini-3.1-pro-preview", "gemini", 1),
        ("gemini-2.5-flash", "gemini", 1),
        ("claude-opus-5-6", "anthropic", 1.1),
        ("claude-haiku-4-5@20251001", "anthropic", 1.1),
        ("claude-opus-4-1@20250805", "anthropic", 1),
    ],
)
def test_only_global_costs_the_vendors_price(environment, vertex, model, vendor, surcharge):
    config = vertex.build_config(["global", "eu"], VENDORS)
    variables = environment(config, ANTHROPIC_API_KEY="unused", **vertex.environment)
    prices = Prices(load_settings(environ=variables).backends)

    def get_cost(backend, name=model):
        return prices.get_cost(Attempt(backend, name, START_TIME), Usage(1000, 100, cached=200))

    vendor_cost = get_cost(vendor, model.replace("@", "-"))
    assert vendor_cost > 0 and get_cost("vertex-global") == vendor_cost
    assert get_cost("vertex-eu") == pytest.approx(vendor_cost * surcharge)


def test_the_served_tier_sets_the_cost(make_interface, vertex):
    interface = make_interface(vertex.build_config(), **vertex.environment)
    prices = Prices(interface.engine.settings.backends)

    def get_cost(traffic_type):
        vertex.traffic_type = traffic_type
        [attempt] = expect_success(interface, HELLO | {"serviceTier": "flex"}).record.attempts
        return prices.get_cost(attempt, attempt.usage)

    assert get_cost("ON_DEMAND") == pytest.approx(2 * get_cost("ON_DEMAND_FLEX"))
    assert get_cost("ON_DEMAND_PRIORITY") > get_cost("ON_DEMAND") > 0
    assert get_cost("PROVISIONED_THROUGHPUT") == 0


def test_a_budget_limits_the_overflow_of_provisioned_throughput(start_worker, vertex):
    worker = start_worker(vertex.build_config(), **vertex.environment)
    key = worker.add("laptop", monthly_budget=0.001)
    vertex.traffic_type = "PROVISIONED_THROUGHPUT"
    assert worker.collect_statuses(key, 20) == [200] * 20
    vertex.traffic_type = "ON_DEMAND"
    statuses = worker.collect_statuses(key, 20)
    assert (statuses[0], statuses[-1]) == (200, 429)
