// Runs one task of the browser check on a device of its own.

import init, { Checks } from "./pkg/burn_tile_web.js";

const GUARANTEED = {
  maxStorageBuffersPerShaderStage: 8,
  maxComputeWorkgroupStorageSize: 16 << 10,
  maxStorageBufferBindingSize: 128 << 20,
  maxBufferSize: 256 << 20,
  maxComputeInvocationsPerWorkgroup: 256,
  maxComputeWorkgroupSizeX: 256,
  maxComputeWorkgroupSizeY: 256,
};

function pretend(type, values) {
  Object.entries(values).forEach(([name, value]) => Object.defineProperty(type.prototype, name, { get: () => value }));
}

/** wgpu asks for the limits and features that it sees, so the browser then enforces these. */
function keepToTheGuarantees(hiddenFeatures) {
  pretend(GPUSupportedLimits, GUARANTEED);
  const has = GPUSupportedFeatures.prototype.has;
  GPUSupportedFeatures.prototype.has = function (name) {
    return !hiddenFeatures.includes(name) && has.call(this, name);
  };
}

/** Spoils each shader that `isChosen` from now on, and counts them. */
function spoilShaders(isChosen) {
  const spoilt = { count: 0 };
  const compile = GPUDevice.prototype.createShaderModule;
  GPUDevice.prototype.createShaderModule = function (descriptor) {
    if (!isChosen(descriptor.code)) return compile.call(this, descriptor);
    spoilt.count++;
    return compile.call(this, { ...descriptor, code: `spoilt on purpose\n${descriptor.code}` });
  };
  return spoilt;
}

const TASKS = {
  /** A second round meets the plans that the first one's self-checks have admitted. */
  async families({ attempt, rounds = 1, only, subgroups }) {
    const names = only ? [only] : Checks.families().filter((name) => subgroups || !name.includes("which is Burn's"));
    const faults = [];
    for (let round = 0; round < rounds; round++) {
      for (const name of names) faults.push(...(await attempt(name)));
    }
    return { faults, count: names.length };
  },

  async tune({ attempt, family, spoils }) {
    const faults = await attempt(family);
    // Once no call is interim, the program's own kernels have all compiled.
    const interimCalls = () => JSON.parse(Checks.rows()).reduce((all, row) => all + (row.source === "interim" ? row.calls : 0), 0);
    for (let before = -1; !faults.length && before !== interimCalls(); ) {
      before = interimCalls();
      faults.push(...(await attempt(family)));
    }
    // The search compiles the pick's bare form and a witness before any challenger.
    let compiled = 0;
    const spoilt = spoils ? spoilShaders((code) => code.includes("fn tile_product") && ++compiled > 2) : {};
    const isTuned = (row) => row.source === "tuned" && row.problem.startsWith("matmul");
    const isOver = () => (spoils ? spoilt.count >= 3 : JSON.parse(Checks.rows()).some(isTuned));
    for (let call = 0; call < 1000 && !faults.length && !isOver(); call++) {
      faults.push(...(await attempt(family)));
    }
    return { faults: [...faults, ...(await attempt(family))], spoilt: spoilt.count };
  },

  async spoil({ attempt, family }) {
    const spoilt = spoilShaders((code) => code.includes("fn tile_product"));
    return { faults: await attempt(family), spoilt: spoilt.count };
  },

  async profile({ checks, family }) {
    return { kernels: await checks.timed(Checks.families().indexOf(family)) };
  },

  async plans({ checks, shapes }) {
    const count = (shape) => {
      try {
        return checks.plans(...shape);
      } catch (error) {
        return error.message;
      }
    };
    return { plans: shapes.map(count) };
  },
};

async function run({ task, setting = "", asGpu = false, ...options }) {
  keepToTheGuarantees(options.subgroups ? ["shader-f16"] : ["shader-f16", "subgroups"]);
  if (asGpu) pretend(GPUAdapterInfo, { isFallbackAdapter: false, subgroupMinSize: 32, subgroupMaxSize: 32 });
  await init();
  const [checks, expected] = [await Checks.open(setting), await (await fetch("host.json")).json()];
  const attempt = (name) =>
    checks.run(Checks.families().indexOf(name), JSON.stringify(expected[name])).then(
      () => [],
      (error) => [`${name}: ${error.message}`],
    );
  return { ...(await TASKS[task]({ checks, attempt, ...options })), rows: JSON.parse(Checks.rows()) };
}

// A panic in a task of CubeCL's would leave the check waiting.
onunhandledrejection = ({ reason }) => reportError(reason);
onmessage = async ({ data }) => postMessage(await run(data));
