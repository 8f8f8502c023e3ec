// Describing elements, and bringing the page in line with a description.
// Users' text only ever becomes a text node.

const byId = (id) => document.getElementById(id);

// A child is a description, a text, a real element, a list of those, or false for none.
// The property `key` tells a child from its siblings, and `onpatch` gets the element afterwards.
const make = (tag, properties = {}, ...children) => ({ tag, properties, children });
const button = (text, onclick, more = {}) => make("button", { type: "button", onclick, ...more }, text);
const hint = (...words) => make("p", { className: "hint" }, ...words);
const cells = (tag, contents) => contents.map((content) => make(tag, {}, content));
const scrolling = (className, ...rows) => make("div", { className: "scrolls", tabIndex: 0 }, make("table", { className }, rows));

function table(header, rows, className = "facts") {
  return scrolling(className, header && make("tr", {}, cells("th", header)), rows.map((row) => make("tr", {}, cells("td", row))));
}

const patched = new WeakMap(); // For each node, the name and the properties that it was last given.

// A child is named by its key, or else by its place, where a child that is left out counts too.
function* named(children, above = "") {
  for (const [n, child] of children.entries()) {
    if (Array.isArray(child)) yield* named(child, `${above}${n}.`);
    else if (child || child === 0) yield [`${child.tag} ${above}${child.properties?.key ?? n}`, child];
  }
}

// Makes an element's children as described, and touches only what differs.
// So scroll, focus, selection and open details stay as the reader left them.
function patch(parent, ...children) {
  const old = new Map([...parent.childNodes].map((node) => [patched.get(node)?.name, node]));
  const described = [...named(children)];
  const nodes = described.map(([name, child]) => {
    if (child instanceof Node) return child;
    const node = old.get(name) ?? (child.tag ? document.createElement(child.tag) : new Text());
    old.delete(name);
    if (child.tag) {
      patch(node, child.children);
      setProperties(node, child.properties, patched.get(node)?.properties ?? {});
    } else if (node.data !== String(child)) node.data = child;
    patched.set(node, { name, properties: child.properties });
    return node;
  });
  arrange(parent, nodes);
  described.forEach(([, child], n) => child.properties?.onpatch?.(nodes[n]));
}

function setProperties(element, properties, before) {
  for (const name of Object.keys({ ...before, ...properties })) {
    const value = properties[name];
    const now = name === "value" || name === "checked" ? element[name] : before[name];
    if (name === "key" || value === now) continue;
    if (!name.includes("-")) element[name] = value ?? "";
    else if (value == null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

// A node that is moved loses its focus and selection. So the others move around the one in use.
function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!wanted.has(node)) node.remove();
  if (!parent.firstChild) return nodes.forEach((node) => parent.append(node));
  if (nodes.every((node, n) => node === parent.childNodes[n])) return;
  const inUse = [document.activeElement, getSelection().anchorNode, parent.firstChild];
  const fixed = inUse.map((used) => nodes.findIndex((node) => node.contains(used))).find((n) => n >= 0);
  for (let n = fixed - 1; n >= 0; n--) if (nodes[n + 1].previousSibling !== nodes[n]) nodes[n + 1].before(nodes[n]);
  for (let n = fixed + 1; n < nodes.length; n++) if (nodes[n - 1].nextSibling !== nodes[n]) nodes[n - 1].after(nodes[n]);
}

// A long name loses its middle, since the names of a sweep tend to differ at their end.
const shortened = (name, most = 32) => (name.length > most ? `${name.slice(0, most - 19)}…${name.slice(-18)}` : name);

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
