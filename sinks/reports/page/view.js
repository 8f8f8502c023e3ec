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

  set(changes, how = "replaceState") {
    this.fields = this.with(changes);
    try {
      history[how](null, "", `#${this.fields}`);
    } catch {
      // A notebook's frame may forbid it. The page then works without.
    }
    this.onchange();
  },

  toggle(name, item) {
    const items = this.all(name);
    this.set({ [name]: items.includes(item) ? items.filter((each) => each !== item) : [...items, item] });
  },

  // Opening adds to the history, so that Back closes it.
  toggleFull(name) {
    if (this.get("full") === name) this.set({ full: "" });
    else this.set({ full: name }, "pushState");
  },

  range(name) {
    const [low, high] = this.all(name).map(Number);
    return low < high ? [low, high] : null;
  },

  get smoothing() {
    return clamp(Number(this.get("smooth")) || 0, 0, 0.99);
  },

  // The range of the x-axis, which all charts share, or null for all of it.
  // `follow` names a run and where its newest step lay. The range moves on as far as that has.
  get zoom() {
    const [name, then] = this.all("follow");
    const moved = newestOf(page.runs.find((run) => run.name === name)) - then;
    return this.range("zoom")?.map((x) => x + (moved || 0)) ?? null;
  },

  // A range that holds the newest step of one of `runs` follows that run, a live one if there is one.
  zoomTo(range, runs = page.shown, more = {}) {
    const [low, high] = range?.toSorted((a, b) => a - b) ?? [];
    const inside = runs.filter((run) => newestOf(run) >= low && newestOf(run) <= high + (high - low) / 20);
    const run = inside.find(({ status }) => status === "live") ?? inside.find((each) => runs.every((other) => !(newestOf(other) > newestOf(each))));
    const zoom = range ? [low, Math.max(high, run ? newestOf(run) : high)].map((x) => Number(x.toPrecision(12))) : [];
    this.set({ zoom, follow: run ? [run.name, newestOf(run)] : [], ...more });
  },

  pan(share) {
    const { zoom } = this;
    if (zoom) this.zoomTo(zoom.map((x) => x + share * (zoom[1] - zoom[0])));
  },

  // The names under which charts keep the ranges of their y-axes.
  get yZooms() {
    return [...this.fields.keys()].filter((name) => name.startsWith("y "));
  },

  zoomOut() {
    this.zoomTo(null, [], Object.fromEntries(this.yZooms.map((name) => [name, []])));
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

const newestOf = (run) => run && axisOf(run)?.place(run.step);
const axisText = (x) => (view.get("x") === "time" ? duration(x) : x >= 1e4 ? whole(x) : brief(x));
