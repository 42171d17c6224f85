// The loss curves. Only the curves stretch with the chart, so its labels keep their size at any width.

const HIGHEST_LOSS = 6;

/** In hundredths of the chart's height, from its top. */
const y = (loss) => 100 * (1 - Math.min(loss, HIGHEST_LOSS) / HIGHEST_LOSS);

function add(name, attributes, text = "") {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", name);
  Object.entries(attributes).forEach(([key, value]) => shape.setAttribute(key, value));
  shape.textContent = text;
  document.getElementById("axes").append(shape);
}

export function drawAxes(steps) {
  for (let loss = 0; loss <= HIGHEST_LOSS; loss++) {
    const level = `${y(loss)}%`;
    add("line", { x1: 0, x2: "100%", y1: level, y2: level });
    add("text", { x: -10, y: level, dy: "0.35em", "text-anchor": "end" }, loss);
  }
  add("text", { x: 0, y: "100%", dy: "1.5em" }, "step 1");
  add("text", { x: "100%", y: "100%", dy: "1.5em", "text-anchor": "end" }, `step ${steps}`);
}

export function drawCurve(side, losses, steps) {
  const point = (loss, step) => `${(100 * step) / Math.max(steps - 1, 1)},${y(loss)}`;
  document.getElementById(`${side}-curve`).setAttribute("points", losses.map(point).join(" "));
}
