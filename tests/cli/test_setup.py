import json
import re
import subprocess
import tomllib

import pytest

from gemini_bridge.clients.setup import CLIENTS, Connection
from gemini_bridge.config import load_settings
from gemini_bridge.server.banner import print_banner
from tests.support.bridge import ADMIN_KEY, ROOT, require_node_modules, require_program

LOCAL = '[backends.local]\nkind = "openai"\nbase_url = "http://127.0.0.1:11434/v1"\n'


def build_route(to, *more, match="*"):
    return "\n".join(["[[routes]]", f'match = "{match}"', f"to = {json.dumps(to)}", *more, ""])


def parse_steps(result):
    """Return the printed setup steps, keyed by caption."""
    assert result.exit_code == 0, result.output
    return dict(re.findall(r"(?m)^# (.*):\n((?s:.*?)\n)(?=\n# |\Z)", result.stdout))


def test_the_manual_has_every_clients_settings():
    manual = (ROOT / "docs/clients.md").read_text()
    for name, write in CLIENTS.items():
        setup = write(Connection("http://127.0.0.1:8080", "YOUR_KEY"))
        section = manual.partition(f"# {setup.title} (`{name}`)\n")[2].partition("\n##")[0]
        for text in setup.steps.values():
            assert f"\n{text}\n```" in section or f"`{text}`" in section, (name, text)


@pytest.mark.system
def test_printed_setup_works_when_pasted(run, bridge, tmp_path):
    require_program("curl")
    (tmp_path / "node_modules").symlink_to(require_node_modules())
    for client in (
        "google-genai",
        "google-genai-js",
        "openai",
        "anthropic",
        "vercel-ai",
        "curl",
        "google-genai-vertex",
        "anthropic-vertex",
    ):
        printed = parse_steps(run("setup", client, "--url", bridge.url + "/"))
        script = printed.pop("In its shell", "") + printed.pop("Run")
        for caption, text in printed.items():
            (tmp_path / caption.removeprefix("In ")).write_text(text)
        pasted = subprocess.run(
            ["sh", "-c", script],
            cwd=tmp_path,
            env={"PATH": bridge.env["PATH"], "HOME": tmp_path, "BRIDGE_API_KEY": ADMIN_KEY},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert "Hello from Gemini." in pasted.stdout, (client, pasted.stderr)


@pytest.mark.parametrize(
    ("config", "tokens"),
    [
        ("", 1_048_576),
        (LOCAL + build_route(["gemini"], 'fallback = "local/qwen3"'), 1_048_576),
        (LOCAL + build_route(["gemini", "local/anthropic/claude-haiku-4-5"]), 200_000),
        (
            LOCAL + "options.extra_body.options.num_ctx = 8192\n" + build_route(["local/qwen3"]),
            8192,
        ),
        (LOCAL + build_route(["local/qwen3"], "context = 65536"), 65_536),
        (LOCAL + build_route(["gemini", "local/qwen3"]), None),
    ],
)
def test_context_size_is_that_of_the_routed_model(run, config, tokens):
    printed = run("setup", "claude", config=config).stdout
    assert re.findall(r"MAX_CONTEXT_TOKENS=(\d+)", printed) == ([str(tokens)] if tokens else [])
    assert ("State it as `context = TOKENS`" in printed) == (tokens is None)


def test_every_agent_is_configured_with_a_small_context_size(run):
    def get_file_text(client):
        printed = parse_steps(run("setup", client, "--context", "131072", "--model", "small"))
        return next(text for caption, text in printed.items() if caption.startswith("In ~/"))

    assert json.loads(get_file_text("gemini-cli"))["model"] == {"compressionThreshold": 0.0625}
    assert tomllib.loads(get_file_text("codex"))["model_context_window"] == 131_072
    assert json.loads(get_file_text("aider"))["openai/small"]["max_input_tokens"] == 131_072
    models = json.loads(get_file_text("opencode"))["provider"]["bridge"]["models"]
    assert models["small"]["limit"]["context"] == 131_072


def test_a_bridge_without_gemini_names_a_model_that_it_serves(run):
    config = LOCAL + build_route(["local/qwen3"], match="coder")
    printed = parse_steps(run("setup", "aider", config=config, GEMINI_API_KEY=None))
    assert printed["Run"] == "aider --model openai/coder\n"


def test_a_members_key_gets_a_model_that_it_can_call(run):
    key = run("keys", "add", "job", "--models", "gemini-*-flash").stdout.strip()
    printed = parse_steps(run("setup", "aider", "--key", key))
    assert printed["Run"] == "aider --model openai/gemini-3.5-flash\n"
    run("keys", "set", "job", "--models", "gemini-embedding-*")
    result = run("setup", "aider", "--key", key)
    assert (result.exit_code, "Add --model" in result.output) == (2, True)


def test_the_banner_names_a_model_that_the_bridge_serves(environment, capsys):
    config = LOCAL + build_route(["local/qwen3"], match="coder")
    print_banner(load_settings(environ=environment(config, GEMINI_API_KEY=None)), "http://bridge")
    assert "/v1beta/models/coder:generateContent" in capsys.readouterr().out


def test_the_admins_key_is_never_printed(run, tmp_path):
    assert ADMIN_KEY not in run("setup", "codex").stdout
    (tmp_path / "state").mkdir()
    (tmp_path / "state/admin.key").write_text("made-at-first-start")
    exports = parse_steps(run("setup", "codex", BRIDGE_API_KEY=None))["In its shell"]
    assert "made-at-first-start" not in exports
    shown = subprocess.check_output(["sh", "-c", exports + "echo $BRIDGE_KEY"], text=True)
    assert shown == "made-at-first-start\n"


def test_an_unknown_client_gets_the_list(run):
    result = run("setup", "vim")
    assert result.exit_code == 2
    assert all(name in result.output for name in CLIENTS)
