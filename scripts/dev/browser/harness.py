"""Serves a folder on localhost, and runs checks on it in headless Chromium."""

import functools
import http.server
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, sync_playwright

# Software WebGPU, unless CHROMIUM_FLAGS names the flags that reach a GPU.
FLAGS = os.environ.get("CHROMIUM_FLAGS", "--enable-unsafe-webgpu --use-webgpu-adapter=swiftshader").split()
LIMIT_SECONDS = 1800


class Failure(Exception):
    pass


def require(holds: object, fault: str) -> None:
    if not holds:
        raise Failure(fault)


class Handler(http.server.SimpleHTTPRequestHandler):
    server: "Site"

    def do_GET(self) -> None:
        name = self.path.removeprefix("/")
        if name in self.server.faults:
            self.server.faults[name](self, Path(self.directory, name).read_bytes())
        else:
            super().do_GET()

    def send_body(self, body: bytes, promised_length: int | None = None) -> None:
        self.send_response(200)
        self.send_header("Content-Type", self.guess_type(self.path))
        self.send_header("Content-Length", str(promised_length or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def end_headers(self) -> None:
        # A cached file would hide the fault that a check gives it later.
        self.send_header("Cache-Control", "no-store")
        super().end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


# Answers the request for a file, given the file's bytes.
Fault = Callable[[Handler, bytes], None]


class Site(http.server.ThreadingHTTPServer):
    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, directory=str(folder)))
        self.faults: dict[str, Fault] = {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        # The browser hangs up on the downloads of a page that it leaves.
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class Tab:
    """A page in a browser context of its own, which shares no compiled shader with an earlier one."""

    def __init__(self, browser: Browser, folder: Path) -> None:
        self.site = Site(folder)
        self.errors: list[str] = []
        self.page: Page = browser.new_page()
        self.page.on("console", lambda it: self.errors.append(it.text) if it.type == "error" else None)
        self.page.on("pageerror", lambda it: self.errors.append(str(it)))

    def open(self, query: str) -> None:
        self.page.goto(f"http://localhost:{self.site.server_port}/?{query}", wait_until="domcontentloaded")

    def wait_for(self, promise: str, argument: object = None, seconds: int = LIMIT_SECONDS) -> Any:
        late = f'new Promise((_, reject) => setTimeout(reject, {seconds}e3, new Error("it never finished")))'
        return self.page.evaluate(f"argument => Promise.race([({promise})(argument), {late}])", argument)

    def train(self, query: str, seconds: int = LIMIT_SECONDS) -> Any:
        self.open(query)
        return self.wait_for("() => outcome", seconds=seconds)

    def text(self, name: str) -> str:
        return str(self.page.inner_text(f"#{name}"))

    def cells(self, row: str) -> list[str]:
        return list(self.page.locator(f"#{row} > *").all_inner_texts())

    def require_no_errors(self) -> None:
        require(not self.errors, "the console has errors:\n" + "\n".join(it[:600] for it in self.errors[:5]))

    def close(self) -> None:
        self.page.close()
        self.site.shutdown()
        self.site.server_close()


Check = Callable[[Tab], str]


def run(chromium: str, folders: Mapping[Check, Path], names: Sequence[str]) -> int:
    """Runs the named checks, or all of them, each on its folder. Gives the exit status."""
    known = {check.__name__: check for check in folders}
    if unknown := set(names) - set(known):
        sys.exit(f"no check is named {', '.join(unknown)}; use any of: {', '.join(known)}")
    failures = 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        for name in names or known:
            tab, start = Tab(browser, folders[known[name]]), time.monotonic()
            try:
                verdict = f"ok: {known[name](tab)}"
            except Exception as fault:
                verdict, failures = "\n".join([f"FAILED: {fault}", *(it[:600] for it in tab.errors[:3])]), failures + 1
            print(f"{name} ({time.monotonic() - start:.0f} s) {verdict}", flush=True)
            tab.close()
    return min(failures, 1)
