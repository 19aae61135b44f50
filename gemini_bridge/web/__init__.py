"""The Flask application. No other package imports Flask."""
