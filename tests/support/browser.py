"""Headless Chromium, driven over its DevTools pipe."""

import base64
import json
import os
import select
import signal
import subprocess

from tests.support.bridge import require_program, wait_until

_FLAGS = (
    *("--headless", "--disable-gpu", "--hide-scrollbars", "--remote-debugging-pipe"),
    # Block all network traffic except to the page under test.
    *("--no-first-run", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-quic", "--disable-breakpad", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--ignore-certificate-errors",  # The test generates nginx's certificate.
    # Start no process for the browser's own interface, and reuse one renderer across navigations.
    *("--no-startup-window", "--disable-extensions", "--disable-site-isolation-trials"),
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,BackForwardCache,"
    "SpareRendererForSitePerProcess,RenderDocument,ProactivelySwapBrowsingInstance",
)
_KEYS = {
    "Tab": (9, ""),
    "Enter": (13, "\r"),
    "ArrowLeft": (37, ""),
    "ArrowRight": (39, ""),
    "ArrowDown": (40, ""),
}


class Browser:
    def __init__(self, directory):
        command = [
            require_program("chromium"),
            *_FLAGS,
            f"--user-data-dir={directory / 'chromium'}",
        ]
        if os.geteuid() == 0:
            command.append("--no-sandbox")  # Required when running as root.
        self._process = subprocess.Popen(
            # The protocol runs over descriptors 3 and 4.
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": os.environ["PATH"], "HOME": str(directory)},
            bufsize=0,
            start_new_session=True,
        )
        self._buffer, self._last_id, self._session = b"", 0, {}
        self.events = []
        tab = self._send("Target.createTarget", url="about:blank")
        self._session = self._send("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Log", "Runtime", "Network"):
            self._send(f"{domain}.enable")
        self._send("Emulation.setFocusEmulationEnabled", enabled=True)

    def open(self, url, width=1200, height=800, scheme="light", scale=1):
        screen = {"width": width, "height": height, "deviceScaleFactor": scale}
        self._send("Emulation.setDeviceMetricsOverride", mobile=False, **screen)
        self._send(
            "Emulation.setEmulatedMedia",
            features=[{"name": "prefers-color-scheme", "value": scheme}],
        )
        self._wait_for_navigation(lambda: self._send("Page.navigate", url=url))

    def set_time_zone(self, zone):
        """Emulate the IANA time zone `zone`, or the system's if it is ""."""
        self._send("Emulation.setTimezoneOverride", timezoneId=zone)

    def set_offline(self, is_offline):
        limits = {"latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
        self._send("Network.emulateNetworkConditions", offline=is_offline, **limits)

    def press_keys(self, *keys):
        """Dispatch key events for `keys`, which are names in `_KEYS`."""
        for key in keys:
            code, text = _KEYS[key]
            event = {"key": key, "windowsVirtualKeyCode": code}
            self._send("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
            self._send("Input.dispatchKeyEvent", type="keyUp", **event)

    def type_text(self, text):
        self._send("Input.insertText", text=text)

    def tab_to(self, selector):
        """Press Tab until the focus is on `selector`. Fails if the keyboard cannot reach it."""
        for _ in range(80):
            if self.run(f"document.activeElement.matches({json.dumps(selector)})"):
                return
            self.press_keys("Tab")
        raise AssertionError(f"Tab never reached {selector}")

    def follow_link(self, selector):
        """Tab to a link or a form's control, press Enter, and wait for the next page."""
        self.tab_to(selector)
        self._wait_for_navigation(lambda: self.press_keys("Enter"))

    def reload_page(self):
        self._wait_for_navigation(lambda: self._send("Page.reload"))

    def sign_in(self, key):
        self.tab_to("[name=key]")
        self.type_text(key)
        self.follow_link("[name=key]")

    def get_text(self, selector="body"):
        return self.run(f"document.querySelector({json.dumps(selector)})?.innerText ?? ''")

    def run(self, script):
        reply = self._send(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def save_screenshot(self, file, height_script="document.documentElement.scrollHeight"):
        size = self.run(f"({{width: innerWidth, height: {height_script}}})")
        clip = {"x": 0, "y": 0, "scale": 1, **size}
        capture = self._send("Page.captureScreenshot", captureBeyondViewport=True, clip=clip)
        file.write_bytes(base64.b64decode(capture["data"]))

    def _wait_for_navigation(self, navigate):
        """Wait until `navigate` has replaced the document, or the `main` element in it."""
        main = "(document.querySelector('main') ?? document)"
        self.run(f"{main}.previous = true")
        navigate()
        wait_until(lambda: self.run(f"!{main}.previous && document.readyState == 'complete'"), 30)

    def _send(self, method, **params):
        self._last_id += 1
        message = {"id": self._last_id, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._receive_message()).get("id") != self._last_id:
            self.events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def _receive_message(self):
        while b"\0" not in self._buffer:
            assert select.select([self._process.stdout], [], [], 60)[0], "Chromium timed out"
            data = self._process.stdout.read(2**20)
            assert data, "Chromium has exited"
            self._buffer += data
        message, self._buffer = self._buffer.split(b"\0", 1)
        return json.loads(message)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            os.killpg(self._process.pid, signal.SIGKILL)
