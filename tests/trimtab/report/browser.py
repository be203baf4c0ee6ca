"""A page in a real, offline chromium, which a test drives over the DevTools pipe."""

import contextlib
import json
import os
import subprocess
from itertools import count

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-sync", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
    *["--no-sandbox"] * (os.geteuid() == 0),
]


class Tab:
    def __init__(self, process):
        self._process, self._ids, self._session = process, count(1), {}
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", flatten=True, **target)
        self.send("Page.enable")

    def open(self, file):
        self.send("Page.navigate", url=file.as_uri())
        self._read(lambda message: message.get("method") == "Page.loadEventFired")

    def send(self, method, **parameters):
        request = {"id": next(self._ids), "method": method, "params": parameters} | self._session
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        return self._read(lambda message: message.get("id") == request["id"])["result"]

    def value(self, expression):
        result = self.send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def click(self, x, y):
        for kind in ("mouseMoved", "mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)
            self.value("new Promise((done) => setTimeout(done, 150))")

    def _read(self, is_wanted):
        while True:
            message = json.loads(b"".join(iter(lambda: self._process.stdout.read(1) or b"\0", b"\0")))
            if is_wanted(message):
                return message


@contextlib.contextmanager
def opened(file):
    """Chromium takes its commands on descriptor 3, and answers on 4."""
    arguments = [*FLAGS, "--remote-debugging-pipe", "--window-size=1280,1400", f"--user-data-dir={file}.profile"]
    command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            tab = Tab(process)
            tab.open(file)
            yield tab
        finally:
            process.terminate()
