// The loss curves.

const [LEFT, RIGHT, TOP, BOTTOM] = [30, 700, 10, 215];
const HIGHEST_LOSS = 6;

const y = (loss) => BOTTOM - (Math.min(loss, HIGHEST_LOSS) / HIGHEST_LOSS) * (BOTTOM - TOP);

function add(name, attributes, text = "") {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", name);
  Object.entries(attributes).forEach(([key, value]) => shape.setAttribute(key, value));
  shape.textContent = text;
  document.getElementById("axes").append(shape);
}

export function drawAxes(steps) {
  for (let loss = 0; loss <= HIGHEST_LOSS; loss++) {
    add("line", { x1: LEFT, x2: RIGHT, y1: y(loss), y2: y(loss) });
    add("text", { x: LEFT - 8, y: y(loss) + 4, "text-anchor": "end" }, loss);
  }
  add("text", { x: LEFT, y: BOTTOM + 18 }, "step 1");
  add("text", { x: RIGHT, y: BOTTOM + 18, "text-anchor": "end" }, `step ${steps}`);
}

export function drawCurve(side, losses, steps) {
  const point = (loss, step) => `${LEFT + (step / Math.max(steps - 1, 1)) * (RIGHT - LEFT)},${y(loss)}`;
  document.getElementById(`${side}-curve`).setAttribute("points", losses.map(point).join(" "));
}
