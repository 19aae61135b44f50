"""Share compiled URL rules and templates between the applications in one process.

A server compiles them once, but the tests create over a thousand applications.
"""

import flask
import jinja2
from werkzeug.routing import Rule

from gemini_bridge.web import frontends, google
from gemini_bridge.web.app import BridgeApp


class _CachingRule(Rule):
    """Reuses the attributes that `compile` sets, since it takes 90% of `create_app`'s time."""

    _compiled_attributes = {}  # noqa: RUF012 - shared between instances

    def compile(self):
        key = (self.rule, self.merge_slashes, repr(self.defaults))
        if key not in self._compiled_attributes:
            super().compile()
            self._compiled_attributes[key] = {
                name: value
                for name, value in vars(self).items()
                if name.startswith("_") or name == "arguments"
            }
        vars(self).update(self._compiled_attributes[key])


class _MemoryBytecodeCache(jinja2.BytecodeCache):
    def __init__(self):
        self._code_by_checksum = {}

    def load_bytecode(self, bucket):
        bucket.code = self._code_by_checksum.get((bucket.key, bucket.checksum))

    def dump_bytecode(self, bucket):
        self._code_by_checksum[bucket.key, bucket.checksum] = bucket.code


def enable_compilation_caches():
    BridgeApp.url_rule_class = _CachingRule
    BridgeApp.jinja_options = BridgeApp.jinja_options | {"bytecode_cache": _MemoryBytecodeCache()}


def preload_url_rules():
    """Enable the caches, and compile the API's URL rules for forked processes to inherit."""
    enable_compilation_caches()
    app = flask.Flask(__name__)
    app.url_rule_class, app.url_map.merge_slashes = _CachingRule, False
    for blueprint in (*frontends.BLUEPRINTS, *google.BLUEPRINTS):
        app.register_blueprint(blueprint)
