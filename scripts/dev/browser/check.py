"""Drives a built page in headless Chromium. `check-browser.sh` builds the page, and then runs this."""

import sys
from pathlib import Path
from typing import Any

import page_checks
from harness import Check, Tab, require, run

IN_WORKER = """options => new Promise((resolve, reject) => {
    const worker = new Worker("check-worker.js", { type: "module" });
    worker.onmessage = ({ data }) => resolve(data);
    worker.onerror = ({ message }) => reject(new Error(message));
    worker.postMessage(options);
})"""
# Long enough for a browser's timer, and on a GPU's plans it has staged rivals.
TUNED_FAMILY = "a wide layer"


def task(tab: Tab, name: str, **options: object) -> Any:
    """Runs a task of `worker.js`, at WebGPU's guaranteed limits."""
    tab.open("steps=none")
    return tab.wait_for(IN_WORKER, {"task": name, **options})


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
    declined = [line for line in report.splitlines() if "Burn's kernel" in line and "no tile kernel takes it" not in line]
    require(not declined and "fma" in report, f"Burn's kernels ran in place of tile kernels:\n{report}")
    require(tab.page.text_content("#sample") and tab.page.get_attribute("#plugin-curve", "points"), "a part is empty")
    label, *shown = tab.cells("loss")
    are_of_step = all(abs(float(cell) - side["losses"][7]) < 1e-3 for cell, side in zip(shown, (plugin, stock)))
    require(label == "loss at step 8" and are_of_step, f"the table has {shown} as the {label}")
    require(tab.page.locator("#report .columns").count() > 1, f"the report was not cut into columns:\n{report}")
    page_checks.require_readable(tab, "built")
    first = [side["times"][0] / 1000 for side in (plugin, stock)]
    return (
        f"on {outcome['adapter']}, a step takes {plugin['later']:.0f} ms against {stock['later']:.0f} ms, "
        f"which is {outcome['ratio']:.2f}x stock Burn's speed, "
        f"and the first took {first[0]:.1f} s against {first[1]:.1f} s"
    )


def families(tab: Tab) -> str:
    outcome = task(tab, "families")
    require_right(tab, outcome)
    products = [row["plan"] or "" for row in outcome["rows"] if row["problem"].startswith("matmul")]
    require(any("workspace" in it for it in products), f"no product was split: {products}")
    return f"{outcome['count']} cases match the host's values"


def gpu_plans(tab: Tab) -> str:
    """With subgroups, which Burn's own products need."""
    outcome = task(tab, "families", asGpu=True, subgroups=True, rounds=2)
    require_right(tab, outcome)
    require("interim" in sources(outcome), "no call ran beside a self-check")
    require(any("staged" in it for it in plans(outcome)), "no self-check admitted a staged plan")
    return f"{outcome['count']} cases match, before and after the self-checks"


def repeatable(tab: Tab) -> str:
    outcome = task(tab, "families", asGpu=True, setting="repeatable", only=TUNED_FAMILY, rounds=2)
    require_right(tab, outcome)
    require(sources(outcome) <= {"model", None}, f"a plan changed with a self-check's answer: {sources(outcome)}")
    return "no plan waits for a self-check"


def tuning(tab: Tab) -> str:
    outcome = task(tab, "tune", setting="tuned", family=TUNED_FAMILY)
    require_right(tab, outcome)
    require("tuned" in sources(outcome), "no timing finished")
    return "a timed plan took over"


def broken_shader(tab: Tab) -> str:
    outcome = task(tab, "spoil", family=TUNED_FAMILY)
    require(outcome["spoilt"] and outcome["faults"], "the read succeeded")
    require("the host has" not in outcome["faults"][0], f"the read gave numbers: {outcome['faults'][0]}")
    require(not any("panicked" in it for it in tab.errors), f"it panicked: {tab.errors}")
    return "the read fails"


def broken_trial(tab: Tab) -> str:
    outcome = task(tab, "tune", setting="tuned", family=TUNED_FAMILY, asGpu=True, spoils=True)
    require(outcome["spoilt"] >= 3, "the search did not go on after a broken challenger")
    require(not outcome["faults"], "\n".join(outcome["faults"]))
    return f"{outcome['spoilt']} challengers were dropped, and every result is right"


def profile(tab: Tab) -> str:
    kernels = task(tab, "profile", family=TUNED_FAMILY)["kernels"]
    tab.require_no_errors()
    require("tile_product" in kernels, f"the product was not timed: {kernels}")
    return f"{len(kernels)} launches were timed"


def large_problems(tab: Tab) -> str:
    """Sizes are 32 bits wide here."""
    fitting, too_large = [[5000, 5000, 1 << 17], [2, 2, 1 << 30]], [[1 << 16, 1 << 16, 1], [1 << 15, 1 << 15, 8]]
    found = task(tab, "plans", shapes=fitting + too_large)["plans"]
    tab.require_no_errors()
    require(all(isinstance(it, int) and it > 0 for it in found[: len(fitting)]), f"a product has no plan: {found}")
    require(all("too large" in str(it) for it in found[len(fitting) :]), f"a size wrapped round: {found}")
    return "they have plans, or are refused by name"


CHECKS: list[Check] = [families, gpu_plans, repeatable, tuning, broken_shader, broken_trial, profile, large_problems, page]


def main(chromium: str, site: str, *names: str) -> int:
    with page_checks.mock_folder() as mock:
        return run(chromium, dict.fromkeys(page_checks.CHECKS, mock) | dict.fromkeys(CHECKS, Path(site)), names)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
