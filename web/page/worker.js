// Trains one side. Compiling kernels keeps this thread busy, so the page has its own.

const GLUE = "pkg/burn_tile_web.js";

function countKernels() {
  let kernels = 0;
  const compile = GPUDevice.prototype.createComputePipeline;
  GPUDevice.prototype.createComputePipeline = function (descriptor) {
    postMessage({ kernels: ++kernels });
    return compile.call(this, descriptor);
  };
}

/** Burn's products need this feature, and wgpu never asks for it. The plugin asks by itself. */
function allowSubgroups() {
  const request = GPUAdapter.prototype.requestDevice;
  GPUAdapter.prototype.requestDevice = function (descriptor) {
    return request.call(this, { ...descriptor, requiredFeatures: [...descriptor.requiredFeatures, "subgroups"] });
  };
}

async function train(burn, { module, side, steps, sample }) {
  postMessage({ loaded: true });
  await burn.default({ module_or_path: module });
  countKernels();
  let start = performance.now();
  if (side === "plugin") burn.install();
  else allowSubgroups();
  const trainer = await burn.Trainer.open();
  for (let step = 0; step < steps; step++) {
    const loss = await trainer.step();
    postMessage({ loss, milliseconds: performance.now() - start });
    if (side === "plugin") postMessage({ report: burn.report() });
    start = performance.now();
  }
  const decoder = new TextDecoder();
  for (let written = 0; written < sample; written++) {
    postMessage({ text: decoder.decode(Uint8Array.of(await trainer.write()), { stream: true }) });
  }
}

// A static import that fails would reach the page as an error with no file and no cause.
onmessage = ({ data }) =>
  import(`./${GLUE}`).then(
    (burn) =>
      train(burn, data).then(
        () => postMessage({ done: true }),
        (error) => postMessage({ failure: error.message }),
      ),
    (error) => postMessage({ notLoaded: GLUE, cause: error.message }),
  );
