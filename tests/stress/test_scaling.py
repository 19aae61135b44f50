"""The scaling benchmark reports a time only for a request to which the feature applied."""

import sys

import pytest

from bench.scaling import measurement
from bench.scaling.__main__ import ROWS
from bench.scaling.generation import HISTORIES
from bench.speed.load import UnexpectedReply

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's CPU clocks")


def test_a_row_fails_once_its_feature_no_longer_applies(tmp_path):
    row = next(each for each in ROWS if each.feature == "Flex")
    with measurement.Testbed(tmp_path, HISTORIES["chat"]) as testbed:
        operation = row.prepare(testbed, 2000, True)
        cpu_before = operation.read_cpu()
        for _ in range(operation.warm_up_count + 1):
            operation.run()
        assert operation.read_cpu() > cpu_before

        testbed.upstream.build_default_response = hide_request_body(testbed.upstream)
        with pytest.raises(UnexpectedReply, match="Flex did not apply"):
            operation.run()


def hide_request_body(upstream):
    build_response = upstream.build_default_response

    def build_response_to_empty_body(request):
        request.body = b"{}"
        return build_response(request)

    return build_response_to_empty_body
