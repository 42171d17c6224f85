"""Checks the page by itself, on a mock of the wasm module. `check-browser.sh --mock` runs this."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Check, Fault, Handler, Tab, require, run

HERE = Path(__file__).resolve().parent
PAGE = HERE.parents[2] / "web/page"
GLUE, WASM = "pkg/burn_tile_web.js", "pkg/burn_tile_web_bg.wasm"
# The header, and a nameless custom section of 64 KiB, so that a download has a middle to break off in.
EMPTY_MODULE = b"\0asm\1\0\0\0" + b"\0\x80\x80\x04" + bytes(1 << 16)
# Each file that the page loads, and what a message about it says.
LOADED = {script.name: "script" for script in sorted(PAGE.glob("*.js"))} | {"worker.js": "worker.js", GLUE: GLUE, WASM: WASM}
SHORT_RUN = "steps=2&stock-steps=2&sample=0"
LIMIT_SECONDS = 20
WIDTHS = [320, 390, 768, 1280]
LEAST_FONT_PIXELS, LEAST_GAP_PIXELS = 12, 8

MEASURE_LAYOUT = """() => {
    const all = (selector) => [...document.querySelectorAll(selector)].filter((it) => it.textContent);
    const ink = (element) => {
        const range = new Range();
        range.selectNodeContents(element);
        return range.getBoundingClientRect();
    };
    const gap = (a, b) => Math.max(b.left - a.right, a.left - b.right, b.top >= a.bottom || a.top >= b.bottom ? 99 : -99);
    const gaps = (group) => group.map(ink).flatMap((a, nth, boxes) => boxes.slice(nth + 1).map((b) => gap(a, b)));
    const { clientWidth, scrollWidth } = document.documentElement;
    const isOutside = (box) => box.left < 0 || box.right > clientWidth;
    const scrolls = (it) => it instanceof HTMLElement && it.scrollWidth > it.clientWidth + 1;
    return {
        excess: scrollWidth - clientWidth,
        overflowing: all("body :not(script, noscript)").filter((it) => isOutside(ink(it)) || scrolls(it)).map((it) => it.id || it.tagName),
        labels: all("svg text").map((it) => parseFloat(getComputedStyle(it).fontSize) * it.getScreenCTM().d),
        gaps: ["svg text", "th, td", "#report span"].flatMap((selector) => gaps(all(selector))),
    };
}"""
RECORD_LOSS_ROW = """globalThis.lossRows = [];
new MutationObserver(() => {
    const cells = [...document.querySelectorAll("#loss > *")].map((it) => it.textContent);
    if (/\\d/.test(cells[0]) && String(cells) !== String(lossRows.at(-1))) lossRows.push(cells);
}).observe(document, { subtree: true, childList: true });"""


@contextlib.contextmanager
def mock_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(PAGE, folder, dirs_exist_ok=True)
        (folder / "pkg").mkdir()
        shutil.copy(HERE / "mock.js", folder / GLUE)
        (folder / WASM).write_bytes(EMPTY_MODULE)
        yield folder


def mock_adapter(tab: Tab, subgroups: bool = True) -> None:
    features = ["timestamp-query", *(["subgroups"] if subgroups else [])]
    adapter = f'{{ features: new Set({json.dumps(features)}), info: {{ description: "<b>Mock</b> Graphics 9000" }} }}'
    tab.page.add_init_script(f'Object.defineProperty(navigator, "gpu", {{ value: {{ requestAdapter: async () => ({adapter}) }} }})')


def train(tab: Tab, query: str) -> Any:
    outcome = tab.train(query, LIMIT_SECONDS)
    require(outcome, tab.text("status"))
    tab.require_no_errors()
    return outcome


def shows_failure(tab: Tab) -> bool:
    return bool(tab.page.is_visible("#status.failed") and tab.page.is_hidden("#progress"))


def require_readable(tab: Tab, state: str) -> None:
    for width in WIDTHS:
        tab.page.set_viewport_size({"width": width, "height": 844})
        if folder := os.environ.get("SCREENSHOTS"):
            tab.page.screenshot(path=Path(folder, f"{state}-{width}.png"), full_page=True)
        found, where = tab.page.evaluate(MEASURE_LAYOUT), f"at {width} px,"
        require(found["excess"] <= 0, f"{where} the page is {found['excess']} px too wide")
        require(not found["overflowing"], f"{where} these overflow: {found['overflowing']}")
        require(all(it > LEAST_FONT_PIXELS - 0.01 for it in found["labels"]), f"{where} the labels' sizes are {found['labels']}")
        gap = min(found["gaps"], default=LEAST_GAP_PIXELS)
        require(gap >= LEAST_GAP_PIXELS, f"{where} two labels or cells are {gap:.1f} px apart")


def no_webgpu(tab: Tab) -> str:
    tab.page.add_init_script("delete Navigator.prototype.gpu")
    require(tab.train("", LIMIT_SECONDS) is None and "has no WebGPU" in tab.text("status"), tab.text("status"))
    tab.require_no_errors()
    return tab.text("status")


def layout(tab: Tab) -> str:
    mock_adapter(tab)
    train(tab, "")
    require(tab.page.locator("svg text").count(), "the chart has no labels")
    require_readable(tab, "done")
    # No mock waits as long as a software adapter does.
    tab.page.eval_on_selector_all("#later-step td", 'cells => cells.forEach((it) => (it.textContent = "126000.0 ms"))')
    require_readable(tab, "slow")
    require(tab.train(f"steps={'9' * 200}", LIMIT_SECONDS) is None, "200 digits passed for a number of steps")
    require_readable(tab, "failed")
    return f"it reads and fits at {', '.join(map(str, WIDTHS))} px"


def text_stays_text(tab: Tab) -> str:
    mock_adapter(tab)
    train(tab, "steps=2&stock-steps=2&sample=30")
    require(all("<b>" in tab.text(it) for it in ("adapter", "sample", "report")), "a tag is missing from the text")
    require(not tab.page.locator("b").count(), "text became markup")
    report = tab.page.evaluate(f'import("./{GLUE}").then((mock) => mock.report())')
    require(tab.text("report").split() == report.split(), f"the report changed:\n{tab.text('report')}")
    tab.train("steps=<b>1</b>", LIMIT_SECONDS)
    require("steps=<b>1</b>" in tab.text("status"), tab.text("status"))
    return "the adapter's name, the sample, the report and the address are shown as they are"


def same_step(tab: Tab) -> str:
    mock_adapter(tab)
    tab.page.add_init_script(RECORD_LOSS_ROW)
    for steps, stock_steps in [(12, 5), (5, 12), (5, 5)]:
        outcome = train(tab, f"steps={steps}&stock-steps={stock_steps}&sample=0")
        plugin, stock = ([f"{loss:.3f}" for loss in outcome[side]["losses"]] for side in ("plugin", "stock"))
        alone = [[f"loss at step {step}", loss, "–"] for step, loss in enumerate(plugin, 1)]
        paired = [[f"loss at step {step}", *losses] for step, losses in enumerate(zip(plugin, stock), 1)]
        shown = tab.page.evaluate("lossRows")
        require(shown == alone + paired, f"the table showed {shown}, and not {alone + paired}")
        require(tab.cells("steps")[1:] == [str(steps), str(stock_steps)], f"the steps are {tab.cells('steps')}")
        require(f"{plugin[-1]} at step {steps}" in tab.text("reached"), tab.text("reached"))
    return "both losses are of the step that the row names, all through a run"


def no_subgroups(tab: Tab) -> str:
    mock_adapter(tab, subgroups=False)
    loss = train(tab, SHORT_RUN)["plugin"]["losses"][-1]
    require(tab.cells("loss") == ["loss at step 2", f"{loss:.3f}", "–"], f"the table has {tab.cells('loss')}")
    require("Stock Burn cannot run" in tab.text("status"), tab.text("status"))
    return "the table has the plugin's last loss alone"


FAULTS: dict[str, Fault] = {
    "missing": lambda handler, body: handler.send_error(404),
    # Some hosts answer with a page of their own, and call that a success.
    "replaced": lambda handler, body: handler.send_error(200),
    "malformed": lambda handler, body: handler.send_body(body + b"\n)("),
    "unanswered": lambda handler, body: None,
    "cut off": lambda handler, body: handler.send_body(body[: len(body) // 2], len(body)),
}


def failed_loads(tab: Tab) -> str:
    mock_adapter(tab)
    for file, words in LOADED.items():
        for name, fault in FAULTS.items():
            tab.site.faults = {file: fault}
            outcome, status = tab.train(SHORT_RUN, LIMIT_SECONDS), tab.text("status")
            require(outcome is None and shows_failure(tab), f"with {file} {name}, no failure shows: {status}")
            require(words in status and "undefined" not in status, f"with {file} {name}, the page says: {status}")
    return f"each of {len(LOADED)} files gives a message when it is {', '.join(FAULTS)}"


def stalled_loads(tab: Tab) -> str:
    """A connection can also die without a word, or come back."""
    mock_adapter(tab)
    tab.page.clock.install()
    for file in LOADED:
        stalled, resumed = threading.Event(), threading.Event()

        def stall(handler: Handler, body: bytes) -> None:
            half = len(body) // 2
            handler.send_body(body[:half], len(body))
            stalled.set()
            resumed.wait(LIMIT_SECONDS)
            handler.wfile.write(body[half:])

        tab.site.faults = {file: stall}
        tab.open(SHORT_RUN)
        require(stalled.wait(LIMIT_SECONDS), f"the page never asked for {file}")
        # Bytes that are still on their way start the page's wait afresh.
        for _ in range(20):
            tab.page.wait_for_timeout(100)
            tab.page.clock.fast_forward("01:00")
            if shows_failure(tab):
                break
        require(shows_failure(tab) and "stalled" in tab.text("status"), f"with {file} stalled: {tab.text('status')}")
        resumed.set()
        outcome = tab.wait_for("() => outcome", seconds=LIMIT_SECONDS)
        tab.page.clock.fast_forward("01:00")
        require(outcome and tab.text("status") == "Done." and not shows_failure(tab), f"{file} came late: {tab.text('status')}")
    return "each file gives a message, and the page goes on if the rest arrives"


def slow_start(tab: Tab) -> str:
    """A first step can take minutes, and that is no stalled download."""
    mock_adapter(tab)
    tab.page.clock.install()
    tab.site.faults = {GLUE: lambda handler, body: handler.send_body(body + b"Trainer.open = () => new Promise(() => {});")}
    tab.open(SHORT_RUN)
    tab.page.get_by_text("Starting burn-tile").wait_for(timeout=LIMIT_SECONDS * 1000)
    tab.page.clock.fast_forward("10:00")
    require(tab.page.is_visible("#progress"), tab.text("status"))
    return "the page waits"


CHECKS: list[Check] = [no_webgpu, layout, text_stays_text, same_step, no_subgroups, failed_loads, stalled_loads, slow_start]


def main(chromium: str, *names: str) -> int:
    with mock_folder() as mock:
        return run(chromium, dict.fromkeys(CHECKS, mock), names)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
