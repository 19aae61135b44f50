"""The application for gunicorn, with a fast clock and background threads that look more often."""

from gemini_bridge.store import periodic, sqlite
from tests.support.fast_app import app

__all__ = ["app"]
periodic.INTERVAL_SCALE, sqlite.LOCK_TIMEOUT = 0.1, 2.0
