// A chart in an SVG element: scales, axes, and things to drag. It knows nothing of regression.
"use strict";

const FAR = 1e5; // pixels; browsers draw nothing sound beyond about this
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

function add(parent, tag, attributes = {}, text = "") {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  element.textContent = text;
  return set(element, attributes);
}

function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function shown(value, digits = 6) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e12)) return Number(value.toPrecision(digits)).toExponential();
  const whole = Math.ceil(Math.log10(size + 1)); // digits before the point are never rounded to zeros
  return value.toLocaleString("en-US", { maximumSignificantDigits: Math.max(digits, whole), useGrouping: size >= 1e4 });
}

function roundTicks([low, high], count) {
  const rough = (high - low) / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((multiple) => multiple * unit >= rough * 0.8);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, k) => (first + k) * step + 0);
}

// Where a logarithmic axis spans whole powers of ten, those; otherwise round numbers.
function logTicks([low, high], count) {
  if (high - low < 2) return roundTicks([10 ** low, 10 ** high], count).map(Math.log10);
  return roundTicks([low, high], Math.min(count, high - low)).filter(Number.isInteger);
}

class Chart {
  constructor(svg, xRange, yRange, xLabel, yLabel, { logY = false } = {}) {
    svg.replaceChildren();
    const { width, height } = svg.getBoundingClientRect();
    const yTicks = (logY ? logTicks : roundTicks)(yRange, height / 60);
    const yTexts = yTicks.map((tick) => shown(logY ? 10 ** tick : tick, 12));
    const left = 28 + 7 * Math.max(2, ...yTexts.map((text) => text.length));
    Object.assign(this, { svg, xRange, yRange, left, right: width - 14, top: 12, bottom: height - 38 });

    const box = { x: left, y: this.top, width: this.right - left, height: this.bottom - this.top };
    add(add(svg, "clipPath", { id: `${svg.id}-clip` }), "rect", box);
    const longest = Math.max(...roundTicks(xRange, 5).map((tick) => shown(tick, 12).length));
    for (const tick of roundTicks(xRange, Math.max(2, box.width / (45 + 8 * longest)))) {
      add(svg, "path", { class: "grid", d: `M${this.x(tick)} ${this.top}V${this.bottom}` });
      add(svg, "text", { class: "tick", x: this.x(tick), y: this.bottom + 15, "text-anchor": "middle" }, shown(tick, 12));
    }
    yTicks.forEach((tick, k) => {
      add(svg, "path", { class: "grid", d: `M${left} ${this.y(tick)}H${this.right}` });
      add(svg, "text", { class: "tick", x: left - 5, y: this.y(tick) + 4, "text-anchor": "end" }, yTexts[k]);
    });
    const short = (text, room) => (text.length > room / 6.5 ? `${text.slice(0, room / 6.5 - 1)}\u2026` : text);
    add(svg, "text", { x: left + box.width / 2, y: height - 4, "text-anchor": "middle" }, short(xLabel, box.width));
    const turned = `translate(12 ${this.top + box.height / 2}) rotate(-90)`;
    add(svg, "text", { transform: turned, "text-anchor": "middle" }, short(yLabel, box.height));
    this.area = add(svg, "g", { "clip-path": `url(#${svg.id}-clip)` });
    add(svg, "rect", { class: "frame", ...box });
  }

  x(value) {
    const [low, high] = this.xRange;
    return this.left + ((value - low) / (high - low)) * (this.right - this.left);
  }

  y(value) {
    const [low, high] = this.yRange;
    return this.bottom - ((value - low) / (high - low)) * (this.bottom - this.top);
  }

  // A point that is very far out is drawn nearer, in the same direction.
  trace(points) {
    const pixels = points.map(([a, b]) => {
      const [x, y] = [this.x(a), this.y(b)];
      const shrink = Math.max(1, Math.abs(x) / FAR, Math.abs(y) / FAR);
      return `${(x / shrink).toFixed(1)} ${(y / shrink).toFixed(1)}`;
    });
    return `M${pixels.join("L")}`;
  }

  // The nearest point within the chart.
  inside([a, b]) {
    return [clamp(a, ...this.xRange), clamp(b, ...this.yRange)];
  }

  valuesAt(event) {
    const origin = this.svg.getBoundingClientRect();
    const [[xLow, xHigh], [yLow, yHigh]] = [this.xRange, this.yRange];
    return [
      xLow + ((event.clientX - origin.left - this.left) / (this.right - this.left)) * (xHigh - xLow),
      yLow + ((this.bottom - event.clientY + origin.top) / (this.bottom - this.top)) * (yHigh - yLow),
    ];
  }

  // `begin` is called as a drag or a key's press starts, and returns a function of how far it has gone.
  movable(element, begin) {
    element.addEventListener("touchstart", (event) => event.preventDefault(), { passive: false }); // or the page scrolls
    element.addEventListener("pointerdown", (down) => {
      const [from, move] = [this.valuesAt(down), begin()];
      element.setPointerCapture(down.pointerId);
      element.onpointermove = (event) => move(this.valuesAt(event).map((value, k) => value - from[k]));
    });
    element.addEventListener("lostpointercapture", () => (element.onpointermove = null));
    element.addEventListener("keydown", (event) => {
      const way = { ArrowUp: [0, 1], ArrowDown: [0, -1], ArrowRight: [1, 0], ArrowLeft: [-1, 0] }[event.key];
      if (!way) return;
      event.preventDefault();
      const share = event.shiftKey ? 0.1 : 0.01;
      begin()([this.xRange, this.yRange].map(([low, high], k) => way[k] * share * (high - low)));
    });
  }

  // A knob with a finger's room around it. Returns the function that places it.
  handle(id, label, begin) {
    const grip = add(this.svg, "circle", { id, class: "grip", r: 22, tabindex: 0, role: "slider", "aria-label": label });
    const knob = add(this.svg, "circle", { class: "knob", r: 7 });
    this.movable(grip, begin);
    return (point, description) => {
      const [a, b] = this.inside(point);
      const place = { cx: this.x(a), cy: this.y(b) };
      set(grip, { ...place, "aria-valuenow": point[1], "aria-valuetext": description });
      set(knob, { ...place, "stroke-dasharray": a === point[0] && b === point[1] ? "none" : "3 2" });
    };
  }
}
