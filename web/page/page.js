// Trains on the plugin and then on stock Burn, each in a worker of its own, since `install` lasts for a worker's life.

import { drawAxes, drawCurve } from "./chart.js";

const NAMES = { plugin: "burn-tile", stock: "stock Burn" };
const MOST = 100_000;

const element = (id) => document.getElementById(id);

/** With no `share`, the bar shows only that work goes on. */
function show(status, share) {
  element("status").textContent = status;
  if (share === undefined) element("progress").removeAttribute("value");
  else element("progress").value = share;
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

async function download() {
  const response = await fetch("pkg/burn_tile_web_bg.wasm");
  if (!response.ok) throw new Error(`The program could not be downloaded: ${response.statusText}.`);
  const size = Number(response.headers.get("Content-Length"));
  let received = 0;
  const counter = new TransformStream({
    transform(chunk, next) {
      received += chunk.length;
      show("Downloading the program…", size ? received / size : undefined);
      next.enqueue(chunk);
    },
  });
  return WebAssembly.compileStreaming(new Response(response.body.pipeThrough(counter), response));
}

/** The median of the later half, by when stock Burn has tuned itself. */
function laterStep(times) {
  const later = times.slice(Math.ceil(times.length / 2)).sort((a, b) => a - b);
  return later[Math.floor(later.length / 2)];
}

function showRow(side, { losses, times }) {
  const later = laterStep(times);
  const cells = [losses.length, losses.at(-1).toFixed(3), `${(times[0] / 1000).toFixed(1)} s`, later ? `${later.toFixed(1)} ms` : ""];
  element(side).querySelectorAll("td").forEach((cell, nth) => (cell.textContent = cells[nth]));
}

/** `width` is the number of steps across the chart. */
function train(task, width) {
  const { side, steps, sample } = task;
  const run = { losses: [], times: [] };
  const worker = new Worker("worker.js", { type: "module" });
  show(`Starting ${NAMES[side]}…`);
  const ended = new Promise((resolve, reject) => {
    const fail = (cause) => reject(new Error(`Training on ${NAMES[side]} failed: ${cause}`));
    worker.onerror = ({ message }) => fail(message ?? "its worker did not load");
    worker.onmessage = ({ data }) => {
      if ("kernels" in data && run.losses.length === 0) show(`Compiling kernels for ${NAMES[side]}: ${data.kernels} so far…`);
      if ("loss" in data) {
        if (!Number.isFinite(data.loss)) return fail(`the loss is ${data.loss}`);
        run.losses.push(data.loss);
        run.times.push(data.milliseconds);
        show(`Training on ${NAMES[side]}: step ${run.losses.length} of ${steps}`, run.losses.length / steps);
        drawCurve(side, run.losses, width);
        showRow(side, run);
      }
      if ("report" in data) element("report").textContent = data.report;
      if ("text" in data) {
        element("sample").append(data.text);
        show("Writing a sample…", element("sample").childNodes.length / sample);
      }
      if ("failure" in data) fail(data.failure);
      if ("done" in data) resolve({ ...run, later: laterStep(run.times) });
    };
  });
  worker.postMessage(task);
  return ended.finally(() => worker.terminate());
}

async function main() {
  const [steps, stockSteps, sample] = [setting("steps", 300, 2), setting("stock-steps", 20, 2), setting("sample", 200, 0)];
  const { adapterName: adapter, runsStock } = await examineAdapter();
  const module = await download();
  const width = Math.max(steps, stockSteps);
  element("adapter").textContent = adapter;
  element("results").hidden = false;
  drawAxes(width);

  const plugin = await train({ module, side: "plugin", steps, sample }, width);
  if (!runsStock) {
    show("Done. Stock Burn cannot run here, since its products need subgroups, which this browser's WebGPU lacks.");
    return { adapter, plugin };
  }
  const stock = await train({ module, side: "stock", steps: stockSteps, sample: 0 }, width);
  const ratio = stock.later / plugin.later;
  element("ratio").textContent = `A step on burn-tile is ${ratio.toFixed(2)} times as fast as on stock Burn.`;
  show("Done.");
  return { adapter, plugin, stock, ratio };
}

/** What the run measured, or null if it failed. */
export const outcome = main()
  .catch((error) => {
    show(error.message);
    element("status").className = "failed";
    return null;
  })
  .finally(() => (element("progress").hidden = true));
