// The list of runs: ticking, filtering and sorting them.

const natural = new Intl.Collator("en", { numeric: true }).compare;
const keysOf = (runs, field) => [...new Set(runs.flatMap((run) => Object.keys(run[field])))];

function differingSettings(runs) {
  const readable = runs.filter((run) => run.status !== "damaged");
  return keysOf(readable, "config").filter((key) => new Set(readable.map((run) => JSON.stringify(run.config[key]))).size > 1);
}

// A column has an id for the address, a title, each run's value, and perhaps a better direction.
function columnsOf(runs) {
  const modes = Object.assign({}, ...runs.map((run) => run.monitors));
  const scores = (field, word) => keysOf(runs, field).map((metric) => ({
    id: `${word} ${metric}`, isScore: true, falls: modes[metric] === "max",
    value: (run) => (metric in run[field] ? asNumber(run[field][metric].value ?? run[field][metric]) : undefined),
    best: field === "bests" ? (run) => run.bests[metric] : null,
  }));
  const last = scores("last", "last");
  const first = scores("bests", "best");
  return [
    { id: "run", value: (run) => run.name },
    ...(first.length ? first : last.filter(({ id }) => id === "last train/loss")),
    ...differingSettings(runs).map((key) => ({ id: `config ${key}`, title: key, value: (run) => run.config[key] })),
    ...scores("scores", "score"),
    { id: "step", value: (run) => run.step },
    ...(view.get("wide") ? [{ id: "status", value: (run) => run.status }, ...last.filter(({ id }) => first.length || id !== "last train/loss")] : []),
  ];
}

// The best comes first, by the exact values. A run without a value comes last either way.
function sortedBy(column, runs, reversed) {
  const isKnown = (run) => column.value(run) != null && !Number.isNaN(column.value(run));
  const order = (a, b) => (typeof a === "number" && typeof b === "number" ? a - b : natural(brief(a), brief(b)));
  const sign = Boolean(column.falls) === reversed ? 1 : -1;
  const known = runs.filter(isKnown).sort((a, b) => sign * order(column.value(a), column.value(b)));
  return [...known, ...runs.filter((run) => !isKnown(run))];
}

// A word like lr=0.01 names a setting, and any other is looked for in the name, status and reason.
function passesFilter(run) {
  return view.get("filter").toLowerCase().split(/\s+/).every((word) => {
    const [key, wanted] = word.split("=");
    const setting = wanted && Object.entries(run.config).find(([name]) => name.toLowerCase() === key)?.[1];
    if (setting === undefined || !wanted) return `${run.name} ${run.words}`.toLowerCase().includes(word);
    return typeof setting === "number" ? setting === Number(wanted) : brief(setting).toLowerCase() === wanted;
  });
}

// As few digits as still tell the column's values apart.
function digitsFor(values) {
  const distinct = [...new Set(values.filter((value) => typeof value === "number"))];
  return [4, 5, 6, 7].find((digits) => new Set(distinct.map((value) => brief(value, digits))).size === distinct.length) ?? 8;
}

function nameCell(run) {
  const tick = make("input", {
    type: "checkbox", checked: isTicked(run), onchange: () => toggleRun(run), "aria-label": `Show ${run.name}`, "data-focus": `tick ${run.name}`,
  });
  const link = make("a", { href: `#${view.with({ run: run.name, full: "" })}`, "data-focus": `open ${run.name}` }, run.name);
  const report = run.report && make("a", { href: run.report }, "report");
  return make("td", {},
    make("div", { className: "name" }, tick, swatch(pen(run.number)), link),
    make("div", { className: `status ${run.status}` }, run.words, report && " · ", report));
}

function valueCell(column, run) {
  const [text, isTop] = [brief(column.value(run), column.digits), column.top === run];
  const inherited = column.best?.(run)?.inherited && make("div", { className: "status" }, "inherited from its parent");
  return make("td", {}, make("span", { className: isTop ? "top" : "", title: isTop ? "The best" : "" }, text, isTop && " ★"), inherited);
}

function light(name) {
  page.lit = name;
  for (const chart of onScreen) chart.draw();
}

function showRunList() {
  const [columns, matching] = [columnsOf(page.runs), page.runs.filter(passesFilter)];
  const sorted = columns.find(({ id }) => id === view.get("sort")) ?? columns[0];
  const reversed = Boolean(view.get("reverse"));
  for (const column of columns) {
    column.digits = digitsFor(page.runs.map(column.value));
    const [top] = column.best ? sortedBy(column, matching.filter((run) => column.best(run) && !column.best(run).inherited), false) : [];
    column.top = top;
  }
  const header = columns.map((column) => {
    const falls = Boolean(column.falls) !== reversed;
    const sort = () => view.set({ sort: column.id, reverse: column === sorted && !reversed ? 1 : "" });
    const title = `${column.title ?? column.id}${column !== sorted ? "" : falls ? "\u00a0↓" : "\u00a0↑"}`;
    const order = column !== sorted ? "none" : falls ? "descending" : "ascending";
    return make("th", { scope: "col", "aria-sort": order }, button(title, sort, { "data-focus": column.id }));
  });
  const rows = sortedBy(sorted, matching, reversed).map((run) => make("tr",
    { "data-run": run.name, onpointerenter: (event) => event.pointerType === "touch" || light(run.name), onpointerleave: () => light(null) },
    nameCell(run), columns.slice(1).map((column) => valueCell(column, run))));
  refill(byId("run-table"), make("thead", {}, make("tr", {}, header)), make("tbody", {}, rows));
  const filtered = matching.length < page.runs.length ? ` The filter leaves out ${page.runs.length - matching.length}.` : "";
  const none = source.isReading ? "Reading the runs…" : "No run has started under this folder yet.";
  byId("run-count").textContent = page.runs.length ? `${page.shown.length} of ${page.runs.length} runs are drawn.${filtered}` : none;
}
