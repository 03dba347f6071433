// The page of `explore`. Runs come from the library; only the loss of a dragged line is worked out here.

const byId = (id) => document.getElementById(id);
const content = JSON.parse(byId("content").textContent);
const { points, best, least, xMean, xSpread, rules } = content;
const yMean = best[1] + best[0] * xMean;
const SLOW_EPOCHS = 12; // most happens early, so these play slowly
const CONTOURS = 10;

const state = { line: [0, yMean], run: null, epoch: 0, onRun: false, timer: null };
let painters = [];

function lossOf([slope, intercept]) {
  const [tilt, lift] = [slope - best[0], intercept - best[1]];
  return least + (xSpread * tilt) ** 2 + (lift + xMean * tilt) ** 2;
}

const heightAt = ([slope, intercept], x) => intercept + slope * x;

function padded(values, share) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = share * (high - low || Math.abs(high) || 1);
  return [low - margin, high + margin];
}

function dataPanel() {
  const [xs, ys] = [0, 1].map((k) => points.map((point) => point[k]));
  // Descent starts from a line at zero, which is shown unless that would flatten the points.
  const [low, high] = padded(ys, 1);
  const yRange = padded(low < 0 && high > 0 ? [...ys, 0] : ys, 0.12);
  const chart = new Chart(byId("data"), padded(xs, 0.08), yRange, content.xName, content.yName);
  const crowding = clamp(Math.sqrt(12 / points.length), 0.2, 1);
  const squares = add(chart.area, "g", { id: "squares", "fill-opacity": 0.2 * crowding, "stroke-opacity": 0.9 * crowding });
  const boxes = points.map(() => add(squares, "rect"));
  const residuals = add(chart.area, "path", { id: "residuals", "stroke-width": 0.4 + 0.7 * crowding });
  for (const [x, y] of points) add(chart.area, "circle", { class: "point", cx: chart.x(x), cy: chart.y(y), r: 2 + 2.5 * crowding });
  const line = add(chart.area, "path", { class: "line" });
  const body = add(chart.area, "path", { id: "line", class: "grip", "stroke-width": 24 });
  chart.movable(body, () => {
    const [slope, intercept] = state.line;
    return ([across, up]) => moveLine([slope, intercept + up - slope * across]);
  });

  const ends = [0.15, 0.85].map((share) => chart.xRange[0] + share * (chart.xRange[1] - chart.xRange[0]));
  const handles = ["left", "right"].map((side, k) =>
    chart.handle(`${side}-handle`, `Height of the line on the ${side}`, () => {
      const [own, other] = [clamp(heightAt(state.line, ends[k]), ...yRange), heightAt(state.line, ends[1 - k])];
      return ([, up]) => {
        const slope = (clamp(own + up, ...yRange) - other) / (ends[k] - ends[1 - k]);
        moveLine([slope, other - slope * ends[1 - k]]);
      };
    }),
  );

  return () => {
    const trace = chart.trace(chart.xRange.map((x) => [x, heightAt(state.line, x)]));
    for (const path of [line, body]) set(path, { d: trace });
    const bars = points.map(([x, y], k) => {
      const [at, from, to] = [chart.x(x), chart.y(y), clamp(chart.y(heightAt(state.line, x)), -FAR, FAR)];
      const side = Math.abs(to - from);
      const leftwards = from < to === state.line[0] >= 0; // away from the line
      set(boxes[k], { x: leftwards ? at - side : at, y: Math.min(from, to), width: side, height: side });
      return `M${at} ${from}V${to}`;
    });
    set(residuals, { d: bars.join("") });
    handles.forEach((place, k) => {
      const height = heightAt(state.line, ends[k]);
      place([ends[k], height], shown(height));
    });
  };
}

function surfacePanel() {
  // Far enough for the start of descent, for the level line that the page opens with, and for the loss to double.
  const doubling = [1, Math.hypot(xSpread, xMean)].map((size) => (size * Math.sqrt(least)) / xSpread);
  const widestStep = rules[0].runs.findLast((run) => run.ending !== "diverged").epochs[1] ?? best;
  const ranges = best.map((value, k) => {
    const gaps = [[0, 0], [0, yMean], widestStep].map((line) => 1.2 * Math.abs(line[k] - value));
    const half = Math.max(...gaps, doubling[k]) || 1;
    return [value - half, value + half];
  });
  const chart = new Chart(byId("surface"), ...ranges, `slope of ${content.xName}`, "intercept");
  add(chart.area, "rect", { width: "100%", height: "100%", fill: "#7fb8d8" });
  const corners = ranges[0].flatMap((slope) => ranges[1].map((intercept) => [slope, intercept]));
  const widest = Math.sqrt(Math.max(...corners.map(lossOf)) - least);
  for (let ring = CONTOURS; ring > 0; ring--) {
    const radius = widest * (ring / (CONTOURS + 1)) ** 1.6;
    const outline = Array.from({ length: 180 }, (_, k) => {
      const tilt = (radius * Math.cos((k * Math.PI) / 90)) / xSpread;
      return [best[0] + tilt, best[1] + radius * Math.sin((k * Math.PI) / 90) - xMean * tilt];
    });
    add(chart.area, "path", { class: "contour", d: `${chart.trace(outline)}Z` });
  }
  const ahead = add(chart.area, "path", { class: "path ahead" });
  const behind = add(chart.area, "path", { class: "path" });
  add(chart.area, "path", { d: `M${chart.x(best[0])} ${chart.y(best[1]) - 8}l5 14-12-9h14l-12 9z` }); // a star
  const place = chart.handle("surface-handle", "Slope and intercept", () => {
    const from = chart.inside(state.line);
    return (change) => moveLine(chart.inside(from.map((value, k) => value + change[k])));
  });

  return () => {
    set(ahead, { d: chart.trace(state.run.epochs) });
    set(behind, { d: chart.trace(state.run.epochs.slice(0, state.epoch + 1)) });
    place(state.line, `slope ${shown(state.line[0])}, intercept ${shown(state.line[1])}`);
  };
}

function curvePanel() {
  const losses = state.run.epochs.map(([, , loss]) => loss);
  const first = losses[0] || 1;
  const level = (loss) => Math.log10(Math.max(loss, first * 1e-12));
  const range = padded([level(least), level(clamp(Math.max(...losses), first, 1000 * first))], 0.08);
  const lastEpoch = Math.max(5, losses.length - 1);
  const chart = new Chart(byId("curve"), [0, lastEpoch], range, "epoch", "loss (log scale)", { logY: true });
  const curve = losses.map((loss, epoch) => [epoch, level(loss)]);
  add(chart.area, "path", { class: "optimum", d: chart.trace([0, lastEpoch].map((epoch) => [epoch, level(least)])) });
  add(chart.area, "path", { class: "line ahead", d: chart.trace(curve) });
  const behind = add(chart.area, "path", { class: "line" });
  const mark = add(chart.svg, "circle", { class: "knob", r: 4 });

  return () => {
    const [epoch, height] = chart.inside(curve[state.epoch]);
    set(behind, { d: chart.trace(curve.slice(0, state.epoch + 1)) });
    set(mark, { cx: chart.x(epoch), cy: chart.y(height), visibility: state.onRun ? "visible" : "hidden" });
  };
}

function paint() {
  const loss = state.onRun ? state.run.epochs[state.epoch][2] : lossOf(state.line);
  byId("loss").value = shown(loss);
  byId("sum").value = shown(loss * content.n);
  ["slope", "intercept"].forEach((id, k) => {
    const isBeingTyped = document.activeElement === byId(id) && byId(id).valueAsNumber === state.line[k];
    if (!isBeingTyped) byId(id).value = Number(state.line[k].toPrecision(digits));
  });
  byId("epoch").value = state.epoch;
  byId("epoch-shown").value = state.epoch;
  byId("play").textContent = state.timer ? "Pause" : "Play";
  for (const painter of painters) painter();
}

function pause() {
  clearTimeout(state.timer);
  state.timer = null;
}

function moveLine(line) {
  pause();
  Object.assign(state, { line, onRun: false });
  paint();
}

function goTo(epoch) {
  Object.assign(state, { epoch, line: state.run.epochs[epoch].slice(0, 2), onRun: true });
  paint();
}

function playFrom(epoch) {
  const isLast = epoch === state.run.epochs.length - 1;
  state.timer = isLast ? null : setTimeout(() => playFrom(epoch + 1), epoch < SLOW_EPOCHS ? 300 : 40);
  goTo(epoch);
}

function listRates() {
  const { runs } = rules[byId("rule").selectedIndex];
  const same = runs.findIndex((run) => run.rate === state.run?.rate);
  byId("rate").replaceChildren(...runs.map((run) => new Option(shown(run.rate))));
  byId("rate").selectedIndex = same < 0 ? 3 : same;
}

function chooseRun() {
  pause();
  const run = (state.run = rules[byId("rule").selectedIndex].runs[byId("rate").selectedIndex]);
  const last = run.epochs.length - 1;
  state.epoch = 0;
  byId("epoch").max = last;
  byId("call").textContent = run.call;
  byId("ending").textContent = {
    converged: `This run reaches the best line in ${last} ${last === 1 ? "epoch" : "epochs"}.`,
    diverged: "This run diverges: the rate is too large.",
    stopped:
      shown(run.epochs[last][2]) === shown(least)
        ? `By epoch ${last}, this run has the least loss to six digits.`
        : `This run is cut off at epoch ${last}, with a loss of ${shown(run.epochs[last][2])}; the least is ${shown(least)}.`,
  }[run.ending];
  painters[2] = curvePanel();
}

function layOut() {
  painters = [dataPanel(), surfacePanel(), curvePanel()];
  paint();
}

// Far from x = 0, slope and intercept nearly cancel, and need more digits to fix the line.
const digits = clamp(6 + Math.floor(Math.log10(1 + Math.abs(xMean) / xSpread)), 6, 16);

byId("least").textContent = shown(least * content.n);
byId("rows").textContent = [
  points.length < content.n ? `Showing ${points.length} of ${shown(content.n, 15)} rows; the sums are over all.` : "",
  content.dropped ? `Left out for a missing value: ${shown(content.dropped, 15)}.` : "",
].join(" ");
byId("rule").replaceChildren(...rules.map((rule) => new Option(rule.name)));

byId("rule").onchange = () => {
  listRates();
  byId("rate").onchange();
};
byId("rate").onchange = () => {
  chooseRun();
  goTo(0);
};
byId("epoch").oninput = () => {
  pause();
  goTo(byId("epoch").valueAsNumber);
};
byId("play").onclick = () => {
  if (!state.timer) return playFrom(state.epoch < state.run.epochs.length - 1 ? state.epoch : 0);
  pause();
  paint();
};
byId("best").onclick = () => moveLine(best);
["slope", "intercept"].forEach((id, k) => {
  byId(id).oninput = () => {
    const typed = byId(id).valueAsNumber;
    if (Math.abs(typed) < 1e100) moveLine(k ? [state.line[0], typed] : [typed, state.line[1]]);
  };
});

listRates();
chooseRun();
let lastSize = "";
new ResizeObserver(([{ contentRect }]) => {
  const size = `${contentRect.width} ${byId("data").clientHeight}`;
  if (size !== lastSize) layOut(); // which would end a drag, so not for every change of height
  lastSize = size;
}).observe(document.body);
