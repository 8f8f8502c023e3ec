// Building elements and writing numbers. Users' text only ever becomes a text node.

const byId = (id) => document.getElementById(id);

function make(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

const button = (text, onclick, more = {}) => make("button", { type: "button", onclick, ...more }, text);
const hint = (...words) => make("p", { className: "hint" }, ...words);

function table(header, rows, className = "facts") {
  const row = (tag, cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell)));
  const whole = make("table", { className }, header && row("th", header), rows.map((cells) => row("td", cells)));
  return make("div", { className: "scrolls", tabIndex: 0 }, whole);
}

// Replaces an element's children, and leaves the keyboard on the one with the same data-focus.
function refill(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.focus;
  parent.replaceChildren(...children.flat().filter(Boolean));
  if (!focused) return;
  const again = [...parent.querySelectorAll("[data-focus]")].find((each) => each.dataset.focus === focused);
  again?.focus({ preventScroll: true });
}

// Strict JSON has no NaN or infinity, so those come as text.
const asNumber = (value) => ({ inf: Infinity, "-inf": -Infinity })[value] ?? Number(value ?? NaN);
const whole = (count) => count.toLocaleString("en");

function brief(value, digits = 5) {
  if (value === undefined) return "–";
  if (Array.isArray(value)) return `[${value.map((each) => brief(each, digits)).join(", ")}]`;
  if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value);
  if (Number.isInteger(value) && Math.abs(value) < 1e15) return String(value);
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e7 ? rounded.toExponential() : String(rounded);
}

function duration(seconds) {
  if (seconds < 120) return `${brief(seconds, 3)} s`;
  return seconds < 7200 ? `${brief(seconds / 60, 3)} min` : `${brief(seconds / 3600, 3)} h`;
}

const COLOURS = [
  "#2f7ed8", "#e8590c", "#2b9e4b", "#d6336c", "#8e5fd6", "#0fa3a8",
  "#c99700", "#8c6246", "#e879c6", "#7d8790", "#8fb31d", "#4b4fd0",
];
const DASHES = [["solid", []], ["dashed", [7, 4]], ["dotted", [2, 3]]];

function pen(number) {
  const [style, dash] = DASHES[Math.floor(number / COLOURS.length) % DASHES.length];
  return { colour: COLOURS[number % COLOURS.length], style, dash };
}

const swatch = ({ colour, style }) => make("span", { className: "swatch", style: `border-top: 3px ${style} ${colour}` });
