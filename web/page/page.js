// Trains on the plugin and then on stock Burn, each in a worker of its own, since `install` lasts for a worker's life.

import { drawAxes, drawCurve } from "./chart.js";
import { showReport } from "./report.js";

const NAMES = { plugin: "burn-tile", stock: "stock Burn" };
const MOST = 100_000;
const PROGRAM = "pkg/burn_tile_web_bg.wasm";

const element = (id) => document.getElementById(id);

function notLoaded(file, cause) {
  return new Error(`The file ${file} did not load${cause ? ` (${cause})` : ""}. Try reloading the page.`);
}

function setting(name, usual, least) {
  const text = new URLSearchParams(location.search).get(name) ?? String(usual);
  if (!/^\d+$/.test(text) || Number(text) < least || Number(text) > MOST) {
    throw new Error(`The address has ${name}=${text}, but that takes a whole number from ${least} to ${MOST}.`);
  }
  return Number(text);
}

async function examineAdapter() {
  if (!isSecureContext) throw new Error("Browsers offer WebGPU only to pages on localhost or https.");
  if (!navigator.gpu) {
    throw new Error("This browser has no WebGPU, which the page needs. Try a recent Chrome, Edge, Firefox or Safari.");
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) {
    throw new Error("This browser offers no GPU through WebGPU. It may be turned off, or the GPU's driver blocked.");
  }
  if (!adapter.features.has("timestamp-query")) {
    throw new Error("This browser's WebGPU has no timestamp queries, which Burn needs.");
  }
  const { description, vendor, architecture } = adapter.info;
  const adapterName = description || `${vendor} ${architecture}`.trim() || "this GPU";
  return { adapterName, runsStock: adapter.features.has("subgroups") };
}

async function download(status) {
  status.showDownload("the program");
  const response = await fetch(PROGRAM);
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  const size = Number(response.headers.get("Content-Length"));
  let received = 0;
  const counter = new TransformStream({
    transform(chunk, next) {
      received += chunk.length;
      status.showDownload("the program", size ? received / size : undefined);
      next.enqueue(chunk);
    },
    flush: () => status.show("Compiling the program…"),
  });
  return WebAssembly.compileStreaming(new Response(response.body.pipeThrough(counter), response));
}

/** The median of the later half, by when stock Burn has tuned itself. */
function laterStep(times) {
  const later = times.slice(Math.ceil(times.length / 2)).sort((a, b) => a - b);
  return later[Math.floor(later.length / 2)];
}

/** `describe` gives a run's cell, or nothing while the run has no such figure. */
function showRow(id, runs, describe) {
  const cells = element(id).querySelectorAll("td");
  [runs.plugin, runs.stock].forEach((run, nth) => (cells[nth].textContent = (run && describe(run)) || "–"));
}

/** The losses are those of the last step that every side in `runs` has reached, since no others compare. */
function showTable(runs) {
  const step = Math.min(...Object.values(runs).map(({ losses }) => losses.length));
  element("loss-label").textContent = `loss at step ${step}`;
  showRow("steps", runs, ({ losses }) => losses.length);
  showRow("loss", runs, ({ losses }) => losses[step - 1].toFixed(3));
  showRow("first-step", runs, ({ times }) => `${(times[0] / 1000).toFixed(1)} s`);
  showRow("later-step", runs, ({ times }) => times.length > 1 && `${laterStep(times).toFixed(1)} ms`);
}

function showReached({ losses }) {
  element("reached").textContent = `burn-tile has reached ${losses.at(-1).toFixed(3)} at step ${losses.length}.`;
}

function train(task, status, onStep) {
  const { side, steps, sample } = task;
  const run = { losses: [], times: [] };
  let hasLoaded = false;
  const worker = new Worker("worker.js", { type: "module" });
  status.showDownload("the worker's scripts");
  const ended = new Promise((resolve, reject) => {
    const fail = (cause) => reject(new Error(`Training on ${NAMES[side]} failed: ${cause}`));
    worker.onerror = ({ message }) => (hasLoaded ? fail(message) : reject(notLoaded("worker.js", message)));
    worker.onmessage = ({ data }) => {
      if ("notLoaded" in data) reject(notLoaded(data.notLoaded, data.cause));
      if ("loaded" in data) {
        hasLoaded = true;
        status.show(`Starting ${NAMES[side]}…`);
      }
      if ("kernels" in data && run.losses.length === 0) status.show(`Compiling kernels for ${NAMES[side]}: ${data.kernels} so far…`);
      if ("loss" in data) {
        if (!Number.isFinite(data.loss)) return fail(`the loss is ${data.loss}`);
        run.losses.push(data.loss);
        run.times.push(data.milliseconds);
        status.show(`Training on ${NAMES[side]}: step ${run.losses.length} of ${steps}`, run.losses.length / steps);
        onStep(side, run);
      }
      if ("report" in data) showReport(data.report);
      if ("text" in data) {
        element("sample").append(data.text);
        status.show("Writing a sample…", element("sample").childNodes.length / sample);
      }
      if ("failure" in data) fail(data.failure);
      if ("done" in data) resolve({ ...run, later: laterStep(run.times) });
    };
  });
  worker.postMessage(task);
  return ended.finally(() => worker.terminate());
}

/** Gives what the run measured. `status` is the status line of `index.html`. */
export async function main(status) {
  status.show("Starting…");
  const [steps, stockSteps, sample] = [setting("steps", 300, 2), setting("stock-steps", 20, 2), setting("sample", 200, 0)];
  const { adapterName: adapter, runsStock } = await examineAdapter();
  const module = await download(status).catch((error) => {
    throw notLoaded(PROGRAM, error.message);
  });
  const width = Math.max(steps, stockSteps);
  element("adapter").textContent = adapter;
  element("results").hidden = false;
  drawAxes(width);

  const runs = {};
  function showStep(side, run) {
    runs[side] = run;
    drawCurve(side, run.losses, width);
    showReached(runs.plugin);
    showTable(runs);
  }

  const plugin = await train({ module, side: "plugin", steps, sample }, status, showStep);
  if (!runsStock) {
    status.end("Done. Stock Burn cannot run here, since its products need subgroups, which this browser's WebGPU lacks.");
    return { adapter, plugin };
  }
  const stock = await train({ module, side: "stock", steps: stockSteps, sample: 0 }, status, showStep);
  const ratio = stock.later / plugin.later;
  element("ratio").textContent = `A step on burn-tile is ${ratio.toFixed(2)} times as fast as on stock Burn.`;
  status.end("Done.");
  return { adapter, plugin, stock, ratio };
}
