// Small charts of the last minute. The server gives only totals, because any web worker may
// answer and none keeps a history. The history is kept in the tab, where it survives a reload.

const WINDOW = 60;
// Readings further apart than this have an outage or a hidden tab between them.
const LONGEST_STEP = 10;
// Each point covers this many steps, which calms a chart of few calls.
const STEPS = 3;
const STORAGE_KEY = "gsyncinvoke.charts";

const perSecond = (value) => `${value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 })}/s`;
const duration = (value) => (value < 0.9995 ? `${+(value * 1000).toPrecision(3)} ms` : `${value.toFixed(1)} s`);
const CHARTS = {
  calls: [(step) => step.calls / step.time, perSecond],
  errors: [(step) => step.errors / step.time, perSecond],
  refused: [(step) => step.refused / step.time, perSecond],
  latency: [(step) => (step.calls ? step.seconds / step.calls : null), duration],
};

let series = {};
try {
  series = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};
} catch {
  // The browser forbids storage. The charts then start empty after a reload.
}

function points(readings, measure) {
  const now = readings.at(-1).time;
  // A short history is stretched, so that a new page does not look empty for a minute.
  const span = Math.max(now - (readings[1]?.time ?? now), 10);
  let first = 0;
  return readings.slice(1).map((after, index) => {
    const x = 120 * (1 - (now - after.time) / span);
    // Totals fall when the server restarts.
    const hasFallen = Object.keys(after).some((key) => after[key] < readings[index][key]);
    if (hasFallen || after.time - readings[index].time > LONGEST_STEP) {
      first = index + 1;
      return { x, value: null };
    }
    const before = readings[Math.max(first, index + 1 - STEPS)];
    return { x, value: measure(Object.fromEntries(Object.keys(after).map((key) => [key, after[key] - before[key]]))) };
  });
}

function draw(chart, readings) {
  const [measure, format] = CHARTS[chart.dataset.chart];
  const all = points(readings, measure);
  const top = Math.max(...all.map((point) => point.value)) || 1;
  const runs = [[]];
  for (const { x, value } of all) {
    if (value === null) runs.push([]);
    else runs.at(-1).push([x.toFixed(1), (100 - (value / top) * 92).toFixed(1)]);
  }
  const drawn = runs.filter((run) => run.length);
  const areas = drawn.map((run) => `M${run[0][0]},100L${run.join(" ")}V100Z`);
  chart.querySelector(".line").setAttribute("d", drawn.map((run) => `M${run.join(" ")}h0`).join(""));
  chart.querySelector(".area").setAttribute("d", areas.join(""));
  const last = all.at(-1)?.value ?? null;
  chart.querySelector("b").textContent = last === null ? "–" : format(last);
}

export function drawCharts(root) {
  let now = null;
  for (const element of root.querySelectorAll("[data-series]")) {
    const reading = JSON.parse(element.dataset.reading);
    now = reading.time;
    const earlier = series[element.dataset.series] ?? [];
    const readings = [...earlier.filter(({ time }) => now - WINDOW <= time && time < now), reading];
    series[element.dataset.series] = readings;
    for (const chart of element.querySelectorAll("[data-chart]")) draw(chart, readings);
  }
  if (now === null) return;
  for (const [key, readings] of Object.entries(series)) if (readings.at(-1).time < now - WINDOW) delete series[key];
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(series));
  } catch {
    // Storage is forbidden or full.
  }
}
