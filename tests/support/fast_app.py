"""The application on a `FastClock`, for gunicorn."""

import os

from gemini_bridge.web.app import create_app
from tests.support.clocks import FastClock

app = create_app(clock=FastClock(*map(float, os.environ["TEST_CLOCK"].split())))
