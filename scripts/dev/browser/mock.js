// Stands in for wasm-bindgen's glue of `web/src/lib.rs`, and needs no GPU.

const SAMPLE = new TextEncoder().encode(`<b>Alice</b> said, “${"curiouser".repeat(10)}” and the Queen went on.\n`);
const ROWS = [
  [160, "152.31", "matmul f32 64x64x2048 TN", "m1x8x4 n1x1x32 k1x1x4 v4 fma direct atomic:2 (model)"],
  [1200000, "140860.25", "matmul f32 64x32x64 NN batch 64", "m1x8x4 n1x1x32 k1x1x4 v4 fma direct workspace:16 (interim)"],
  [80, "61.02", "attention f32 64x64 of 32 causal batch 64 or less", "m1x8x4 n1x1x32 k1x1x4 v4 fma direct whole (tuned)"],
  [40, "3.50", "sum f32 64x2048 T lightly fused", ""],
  [1, "", "matmul f32 1x256x64 NN", `barred: <b>${"a_long_name_".repeat(12)}</b>`],
];

// A browser without WebGPU lacks these classes, which the page's worker wraps.
globalThis.GPUDevice ??= class {};
globalThis.GPUAdapter ??= class {};

let isInstalled = false;

export default async function init({ module_or_path }) {
  await WebAssembly.instantiate(module_or_path);
}

export function install() {
  isInstalled = true;
}

/** Has the columns of `Report`'s `Display`. */
export function report() {
  const width = Math.max(...ROWS.map((row) => row[2].length));
  const line = ([calls, time, problem, plan]) =>
    `${String(calls).padStart(9)} ${time.padStart(10)}  ${problem.padEnd(width)}${plan && `  ${plan}`}`;
  const heading = ["burn-tile: 1200280 calls on tile kernels, 0 on Burn's", "a <b>mock</b>", "    calls   about ms  problem"];
  return [...heading, ...ROWS.map(line)].join("\n");
}

export class Trainer {
  steps = 0;
  written = 0;

  static async open() {
    return new Trainer();
  }

  /** The sides differ in pace, and by a little in loss, so that a check can tell them apart. */
  async step() {
    await new Promise((resolve) => setTimeout(resolve, isInstalled ? 2 : 10));
    return 1.8 + 3.8 / Math.sqrt(1 + this.steps++ / 4) + (isInstalled ? 0 : 0.002);
  }

  async write() {
    return SAMPLE[this.written++ % SAMPLE.length];
  }
}
