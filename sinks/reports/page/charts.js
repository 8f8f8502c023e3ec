// Draws the page's charts. Users' text only ever goes into textContent.
const { charts, marks } = JSON.parse(document.getElementById("data").textContent);
const tip = document.getElementById("tip");
const [LEFT, RIGHT, TOP, BOTTOM, WIDTH] = [56, 428, 8, 236, 440];
const PALETTE = ["#1f6fd0", "#e07b00", "#1a9641", "#c0392b", "#8e44ad", "#00939a", "#8c564b", "#d4479b"];
const MOST_IN_A_TIP = 6, MOST_IN_A_LEGEND = 8;

const colourOf = (number) => PALETTE[number] ?? `hsl(${(number * 137.5) % 360} 60% 45%)`;
const markColour = (mark) =>
  "colour" in mark ? colourOf(mark.colour) : ({ rollback: "#c0392b", resume: "#8a94a0" })[mark.kind] ?? "#8e44ad";

function shown(value, digits) {
  const size = Math.abs(value), rounded = Number(value.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

function add(parent, name, attributes, text = "") {
  const element = document.createElementNS(parent.namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function labelled(parent, name, colour, text) {
  const element = add(parent, name, {});
  add(element, "i", { class: "swatch" }).style.background = colour;
  element.append(text);
}

function ticks(low, high, least = 0) {
  const rough = high / 5 - low / 5, power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, power * [1, 2, 5, 10].find((factor) => power * factor >= rough * 0.999));
  const first = Math.ceil(low / gap);
  return Array.from({ length: 7 }, (_, index) => (first + index) * gap).filter((tick) => tick <= high);
}

// The index of the first step that is not below `step`.
function search(steps, step) {
  let [low, high] = [0, steps.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    steps[middle] < step ? (low = middle + 1) : (high = middle);
  }
  return low;
}

class Chart {
  constructor({ title, lines }) {
    const figure = document.getElementById("chart").content.firstElementChild.cloneNode(true);
    this.lines = lines;
    this.svg = figure.querySelector("svg");
    [this.plot, this.band, this.dots] = this.svg.children;
    this.log = figure.querySelector("input");
    figure.querySelector("b").textContent = title;
    for (const line of lines.length > MOST_IN_A_LEGEND ? [] : lines)
      labelled(figure.querySelector(".legend"), "span", colourOf(line.colour), line.label);
    this.log.onchange = () => this.draw();
    this.svg.onpointerdown = (event) => {
      this.dragFrom = this.pointOf(event)[0];
      this.svg.setPointerCapture(event.pointerId);
    };
    this.svg.onpointermove = (event) => this.hover(event);
    this.svg.onpointerup = (event) => this.endDrag(this.pointOf(event)[0]);
    this.svg.onpointerleave = () => ((tip.hidden = true), this.dots.replaceChildren());
    this.svg.ondblclick = () => zoom(null);
    document.getElementById("charts").append(figure);
  }

  // Where a value lies on the vertical axis, or null if it has no place there.
  height(value) {
    if (value === null || (this.log.checked && value <= 0)) return null;
    return this.log.checked ? Math.log10(value) : value;
  }

  draw() {
    const [first, last] = span;
    let [low, high] = [Infinity, -Infinity];
    for (const { steps, values } of this.lines) {
      const [from, to] = [search(steps, first), search(steps, last + 1e-9)];
      const wider = to - from < 2 ? 1 : 0;
      for (const value of values.slice(Math.max(from - wider, 0), to + wider)) {
        const height = this.height(value);
        if (height !== null) [low, high] = [Math.min(low, height), Math.max(high, height)];
      }
    }
    if (low > high) [low, high] = [0, 1];
    const margin = high / 25 - low / 25 || Math.abs(high) / 10 || 1;
    [low, high] = [low - margin, high + margin];
    this.x = (step) => LEFT + ((step - first) / (last - first)) * (RIGHT - LEFT);
    this.y = (height) => BOTTOM - ((height / 2 - low / 2) / (high / 2 - low / 2)) * (BOTTOM - TOP);
    this.plot.replaceChildren();
    this.drawAxes(low, high);
    // An inner svg clips what it holds.
    const box = [LEFT - 4, 0, RIGHT - LEFT + 8, BOTTOM];
    const inside = add(this.plot, "svg", { x: box[0], width: box[2], height: box[3], viewBox: box.join(" ") });
    for (const mark of marks) {
      const x = this.x(mark.step), y2 = this.lines.length > MOST_IN_A_LEGEND ? TOP + 12 : BOTTOM;
      add(inside, "line", { class: "mark", stroke: markColour(mark), x1: x, x2: x, y1: TOP, y2 });
    }
    for (const line of this.lines) this.drawLine(add(inside, "g", { "data-colour": line.colour }), line);
  }

  drawAxes(low, high) {
    let levels = ticks(low, high);
    if (this.log.checked)
      levels = high - low > 2 ? ticks(low, high, 1) : ticks(10 ** low, 10 ** high).map(Math.log10);
    for (const level of levels) {
      const y = this.y(level), value = this.log.checked ? 10 ** level : level;
      add(this.plot, "line", { class: "grid", x1: LEFT, x2: RIGHT, y1: y, y2: y });
      add(this.plot, "text", { x: LEFT - 6, y: y + 4, "text-anchor": "end" }, shown(value, 5));
    }
    for (const step of ticks(...span, 1)) {
      const x = this.x(step), anchor = x > RIGHT - 20 ? "end" : "middle";
      add(this.plot, "line", { class: "grid", x1: x, x2: x, y1: TOP, y2: BOTTOM });
      add(this.plot, "text", { x, y: BOTTOM + 16, "text-anchor": anchor }, step.toLocaleString("en"));
    }
  }

  drawLine(group, { steps, values, colour, best }) {
    const [from, to] = [Math.max(search(steps, span[0]) - 1, 0), search(steps, span[1]) + 1];
    let path = "", pen = "M";
    for (let index = from; index < Math.min(to, steps.length); index++) {
      const height = this.height(values[index]);
      if (height !== null) {
        const [x, y] = [this.x(steps[index]).toFixed(1), this.y(height).toFixed(1)];
        path += `${pen}${x} ${y}${pen === "M" ? "h0" : ""}`;
        if (to - from < 30 && this.lines.length <= MOST_IN_A_LEGEND)
          add(group, "circle", { cx: x, cy: y, r: 2, fill: colourOf(colour) });
      }
      pen = height === null ? "M" : "L";
    }
    add(group, "path", { class: "line", stroke: colourOf(colour), d: path });
    if (best && this.height(best[1]) !== null) {
      const [cx, cy] = [this.x(best[0]), this.y(this.height(best[1]))];
      add(group, "circle", { cx, cy, r: 4.5, fill: "none", stroke: colourOf(colour) });
    }
  }

  pointOf(event) {
    const box = this.svg.getBoundingClientRect(), scale = WIDTH / box.width;
    const x = (event.clientX - box.left) * scale;
    return [Math.min(Math.max(x, LEFT), RIGHT), (event.clientY - box.top) * scale];
  }

  stepAt(x) {
    return span[0] + ((x - LEFT) / (RIGHT - LEFT)) * (span[1] - span[0]);
  }

  hover(event) {
    const [x, y] = this.pointOf(event), step = this.stepAt(x);
    if (this.dragFrom !== undefined) {
      this.band.setAttribute("x", Math.min(x, this.dragFrom));
      this.band.setAttribute("width", Math.abs(x - this.dragFrom));
    }
    const points = this.lines.map((line) => {
      let index = Math.min(search(line.steps, step), line.steps.length - 1);
      if (index && step - line.steps[index - 1] < line.steps[index] - step) index--;
      const height = this.height(line.values[index]);
      const at = [this.x(line.steps[index]), height === null ? TOP : this.y(height)];
      return { line, index, at, distance: Math.hypot(at[0] - x, at[1] - y) };
    });
    tip.replaceChildren();
    this.dots.replaceChildren();
    for (const { line, index, at } of points.sort((a, b) => a.distance - b.distance).slice(0, MOST_IN_A_TIP)) {
      const value = line.values[index] === null ? "not finite" : shown(line.values[index], 6);
      const words = `${line.label}: ${value} at step ${line.steps[index].toLocaleString("en")}`;
      labelled(tip, "div", colourOf(line.colour), words);
      add(this.dots, "circle", { cx: at[0], cy: at[1], r: 3.5, fill: colourOf(line.colour) });
    }
    for (const mark of marks.filter((each) => Math.abs(this.x(each.step) - x) < 5).slice(0, MOST_IN_A_TIP))
      labelled(tip, "div", markColour(mark), mark.text);
    tip.hidden = false;
    tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
    tip.style.top = `${event.clientY + 14}px`;
  }

  endDrag(x) {
    const ends = [this.dragFrom ?? x, x].sort((a, b) => a - b);
    this.dragFrom = undefined;
    this.band.setAttribute("width", 0);
    if (ends[1] - ends[0] > 5) zoom([Math.floor(this.stepAt(ends[0])), Math.ceil(this.stepAt(ends[1]))]);
  }
}

// All charts show the same steps.
const lastStep = charts.flatMap((chart) => chart.lines).reduce((most, line) => Math.max(most, line.steps.at(-1)), 1);
const drawn = charts.map((chart) => new Chart(chart));
let span;

function zoom(steps) {
  span = steps ?? [0, lastStep];
  for (const chart of drawn) chart.draw();
}

function highlight(number) {
  for (const group of document.querySelectorAll("[data-colour]"))
    group.classList.toggle("faint", number !== null && Number(group.dataset.colour) !== number);
}

function connectTable([header, ...rows]) {
  rows.forEach((row, number) => {
    const name = row.cells[0].textContent;
    row.cells[0].textContent = "";
    labelled(row.cells[0], "span", colourOf(number), name);
    row.onpointerenter = () => highlight(number);
    row.onpointerleave = () => highlight(null);
  });
  for (const title of header.cells)
    title.onclick = () => {
      const sign = (title.dataset.sign = -(title.dataset.sign ?? -1));
      const text = (row) => row.cells[title.cellIndex].textContent;
      const value = (row) => Number(text(row).replaceAll(",", ""));
      const order = (a, b) => value(a) - value(b) || text(a).localeCompare(text(b), "en", { numeric: true });
      header.after(...rows.sort((a, b) => isNaN(value(a)) - isNaN(value(b)) || sign * order(a, b)));
    };
}

zoom(null);
if (document.getElementById("runs")) connectTable([...document.getElementById("runs").rows]);
