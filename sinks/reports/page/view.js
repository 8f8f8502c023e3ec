// What the reader has chosen. It lives in the address, so a reload or a link keeps it.

const view = {
  fields: new URLSearchParams(location.hash.slice(1)),
  onchange: () => {},

  get(name) {
    return this.fields.get(name) ?? "";
  },

  all(name) {
    return this.fields.getAll(name);
  },

  with(changes) {
    const fields = new URLSearchParams(this.fields);
    for (const [name, value] of Object.entries(changes)) {
      fields.delete(name);
      for (const each of [value].flat()) if (each || each === 0) fields.append(name, each);
    }
    return fields;
  },

  set(changes) {
    this.fields = this.with(changes);
    try {
      history.replaceState(null, "", `#${this.fields}`);
    } catch {
      // A notebook's frame may forbid it. The page then works without.
    }
    this.onchange();
  },

  toggle(name, item) {
    const items = this.all(name);
    this.set({ [name]: items.includes(item) ? items.filter((each) => each !== item) : [...items, item] });
  },

  // The range of the x-axis, which all charts share, or null for all of it.
  get zoom() {
    const [low, high] = this.all("zoom").map(Number);
    return low < high ? [low, high] : null;
  },
};

addEventListener("hashchange", () => {
  view.fields = new URLSearchParams(location.hash.slice(1));
  view.onchange();
});

// The runs are ticked by naming those that are on, or those that are off, whichever is shorter.
const isTicked = (run) => (view.get("only") ? view.all("on").includes(run.name) : !view.all("off").includes(run.name));
const toggleRun = (run) => view.toggle(view.get("only") ? "on" : "off", run.name);

// Where a point lies on another axis: `pairs` are [step, place], and both rise.
function along(pairs, x, from = 0) {
  let [low, high] = [0, pairs.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (pairs[middle][from] <= x) low = middle;
    else high = middle;
  }
  const [a, b] = [pairs[low], pairs[high]];
  return a[1 - from] + ((x - a[from]) * (b[1 - from] - a[1 - from])) / (b[from] - a[from] || 1);
}

function axisOf(run) {
  const pairs = { epoch: run.epochs, time: run.clock }[view.get("x")];
  if (!pairs) return { place: (step) => step, step: (place) => place };
  return pairs.length > 1 ? { place: (step) => along(pairs, step), step: (place) => along(pairs, place, 1) } : null;
}

const axisText = (x) => (view.get("x") === "time" ? duration(x) : x >= 1e4 ? whole(x) : brief(x, 6));
