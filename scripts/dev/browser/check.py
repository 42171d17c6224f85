"""Drives a built page in headless Chromium. `check-browser.sh` builds the page, and then runs this."""

import functools
import http.server
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from playwright.sync_api import Browser, Page, sync_playwright

# Software WebGPU, unless CHROMIUM_FLAGS names the flags that reach a GPU.
FLAGS = os.environ.get("CHROMIUM_FLAGS", "--enable-unsafe-webgpu --use-webgpu-adapter=swiftshader").split()
LIMIT_SECONDS = 1800
IN_WORKER = """options => new Promise((resolve, reject) => {
    const worker = new Worker("check-worker.js", { type: "module" });
    worker.onmessage = ({ data }) => resolve(data);
    worker.onerror = ({ message }) => reject(new Error(message));
    worker.postMessage(options);
})"""
# Long enough for a browser's timer, and on a GPU's plans it has staged rivals.
TUNED_FAMILY = "a wide layer"


class Failure(Exception):
    pass


def require(holds: object, fault: str) -> None:
    if not holds:
        raise Failure(fault)


class Tab:
    """A page in a browser context of its own, which shares no compiled shader with an earlier one."""

    def __init__(self, browser: Browser, origin: str) -> None:
        self.origin = origin
        self.errors: list[str] = []
        self.page: Page = browser.new_page()
        self.page.on("console", lambda it: self.errors.append(it.text) if it.type == "error" else None)
        self.page.on("pageerror", lambda it: self.errors.append(str(it)))

    def wait_for(self, promise: str, argument: object = None) -> Any:
        late = f'new Promise((_, reject) => setTimeout(reject, {LIMIT_SECONDS}e3, new Error("it never finished")))'
        return self.page.evaluate(f"argument => Promise.race([({promise})(argument), {late}])", argument)

    def train(self, query: str) -> Any:
        self.page.goto(f"{self.origin}/?{query}")
        return self.wait_for('() => import("./page.js").then(page => page.outcome)')

    def task(self, **options: object) -> Any:
        """Runs a task of `worker.js`, at WebGPU's guaranteed limits."""
        self.page.goto(f"{self.origin}/?steps=none")
        return self.wait_for(IN_WORKER, options)

    def text(self, name: str) -> str:
        return str(self.page.inner_text(f"#{name}"))

    def require_no_errors(self) -> None:
        require(not self.errors, "the console has errors:\n" + "\n".join(it[:600] for it in self.errors[:5]))


def plans(outcome: Any) -> list[str]:
    return [row["plan"] for row in outcome["rows"] if row["plan"]]


def sources(outcome: Any) -> set[str]:
    return {row["source"] for row in outcome["rows"]}


def require_right(tab: Tab, outcome: Any) -> None:
    require(not outcome["faults"], "\n".join(it[:600] for it in outcome["faults"]))
    tab.require_no_errors()


def page(tab: Tab) -> str:
    outcome = tab.train("steps=20&stock-steps=8&sample=8")
    require(outcome, tab.text("status"))
    tab.require_no_errors()
    plugin, stock, report = outcome["plugin"], outcome["stock"], tab.text("report")
    require(plugin["losses"][-1] < plugin["losses"][0] - 2, f"the loss did not fall: {plugin['losses']}")
    require(all(abs(a - b) < 1e-2 for a, b in zip(plugin["losses"], stock["losses"])), f"the losses differ: {outcome}")
    require(" 0 on Burn's" in report and "fma" in report, f"Burn's kernels ran:\n{report}")
    require(tab.page.text_content("#sample") and tab.page.get_attribute("#plugin-curve", "points"), "a part is empty")
    first = [run["times"][0] / 1000 for run in (plugin, stock)]
    return (
        f"on {outcome['adapter']}, a step takes {plugin['later']:.0f} ms against {stock['later']:.0f} ms, "
        f"which is {outcome['ratio']:.2f}x stock Burn's speed, "
        f"and the first took {first[0]:.1f} s against {first[1]:.1f} s"
    )


def no_webgpu(tab: Tab) -> str:
    tab.page.add_init_script("delete Navigator.prototype.gpu")
    require(tab.train("") is None and "has no WebGPU" in tab.text("status"), tab.text("status"))
    tab.require_no_errors()
    return tab.text("status")


def families(tab: Tab) -> str:
    outcome = tab.task(task="families")
    require_right(tab, outcome)
    products = [row["plan"] or "" for row in outcome["rows"] if row["problem"].startswith("matmul")]
    require(any("workspace" in it for it in products), f"no product was split: {products}")
    return f"{outcome['count']} cases match the host's values"


def gpu_plans(tab: Tab) -> str:
    """With subgroups, which Burn's own products need."""
    outcome = tab.task(task="families", asGpu=True, subgroups=True, rounds=2)
    require_right(tab, outcome)
    require("interim" in sources(outcome), "no call ran beside a self-check")
    require(any("staged" in it for it in plans(outcome)), "no self-check admitted a staged plan")
    return f"{outcome['count']} cases match, before and after the self-checks"


def repeatable(tab: Tab) -> str:
    outcome = tab.task(task="families", asGpu=True, setting="repeatable", only=TUNED_FAMILY, rounds=2)
    require_right(tab, outcome)
    require(sources(outcome) <= {"model", None}, f"a plan changed with a self-check's answer: {sources(outcome)}")
    return "no plan waits for a self-check"


def tuning(tab: Tab) -> str:
    outcome = tab.task(task="tune", setting="tuned", family=TUNED_FAMILY)
    require_right(tab, outcome)
    require("tuned" in sources(outcome), "no timing finished")
    return "a timed plan took over"


def broken_shader(tab: Tab) -> str:
    outcome = tab.task(task="spoil", family=TUNED_FAMILY)
    require(outcome["spoilt"] and outcome["faults"], "the read succeeded")
    require("the host has" not in outcome["faults"][0], f"the read gave numbers: {outcome['faults'][0]}")
    require(not any("panicked" in it for it in tab.errors), f"it panicked: {tab.errors}")
    return "the read fails"


def broken_trial(tab: Tab) -> str:
    outcome = tab.task(task="tune", setting="tuned", family=TUNED_FAMILY, asGpu=True, spoils=True)
    require(outcome["spoilt"] >= 3, "the search did not go on after a broken challenger")
    require(not outcome["faults"], "\n".join(outcome["faults"]))
    return f"{outcome['spoilt']} challengers were dropped, and every result is right"


def profile(tab: Tab) -> str:
    kernels = tab.task(task="profile", family=TUNED_FAMILY)["kernels"]
    tab.require_no_errors()
    require("tile_product" in kernels, f"the product was not timed: {kernels}")
    return f"{len(kernels)} launches were timed"


def large_problems(tab: Tab) -> str:
    """Sizes are 32 bits wide here."""
    fitting, too_large = [[5000, 5000, 1 << 17], [2, 2, 1 << 30]], [[1 << 16, 1 << 16, 1], [1 << 15, 1 << 15, 8]]
    found = tab.task(task="plans", shapes=fitting + too_large)["plans"]
    tab.require_no_errors()
    require(all(isinstance(it, int) and it > 0 for it in found[: len(fitting)]), f"a product has no plan: {found}")
    require(all("too large" in str(it) for it in found[len(fitting) :]), f"a size wrapped round: {found}")
    return "they have plans, or are refused by name"


CHECKS: list[Callable[[Tab], str]] = [
    no_webgpu, families, gpu_plans, repeatable, tuning, broken_shader, broken_trial, profile, large_problems, page,
]


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


def main(chromium: str, site: str, *names: str) -> int:
    known = {check.__name__: check for check in CHECKS}
    if unknown := set(names) - set(known):
        sys.exit(f"no check is named {', '.join(unknown)}; use any of: {', '.join(known)}")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=site))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    failures = 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        for name in names or known:
            tab, start = Tab(browser, f"http://localhost:{server.server_port}"), time.monotonic()
            try:
                verdict = f"ok: {known[name](tab)}"
            except Exception as fault:
                verdict, failures = "\n".join([f"FAILED: {fault}", *(it[:600] for it in tab.errors[:3])]), failures + 1
            print(f"{name} ({time.monotonic() - start:.0f} s) {verdict}", flush=True)
            tab.page.close()
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
