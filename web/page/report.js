// The plugin's report, whose lines are wider than a phone. Cut into their columns, they can wrap and stay aligned.

/** Calls, milliseconds, the problem, and its plan if it has one. Any other line is shown whole. */
const COLUMNS = /^ *(\d+|calls) +(\d+\.\d+|about ms|)  (\S.*?)(?:  +(.*))?$/;

function cell(text) {
  const span = document.createElement("span");
  span.textContent = text;
  return span;
}

function row(line) {
  const div = document.createElement("div");
  const columns = line.match(COLUMNS)?.slice(1);
  div.className = columns ? "columns" : "";
  div.append(...(columns?.map((text) => cell(text ?? "")) ?? [line]));
  return div;
}

export function showReport(report) {
  document.getElementById("report").replaceChildren(...report.split("\n").map(row));
}
