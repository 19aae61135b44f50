"""Settings from the environment and from the TOML file."""

from gemini_bridge.config.load import load_settings
from gemini_bridge.config.model import GOOGLE_URL, BackendConfig, Limits, Route, Settings

__all__ = ["GOOGLE_URL", "BackendConfig", "Limits", "Route", "Settings", "load_settings"]
