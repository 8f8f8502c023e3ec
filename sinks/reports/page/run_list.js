// The list of runs: its columns, and ticking and sorting its rows.

const keysOf = (runs, field) => [...new Set(runs.flatMap((run) => Object.keys(run[field])))];
const CHANGES = { lr: "rate changed", settings: "settings changed", config: "config changed", rollback: "rolled back", reopen: "reopened" };

// Where a run came from, and what was done to it.
function tagsOf(run) {
  const tag = ({ kind, step, text }) => (kind === "fork"
    ? `fork of ${text.match(/([^/]+?)(\/_?trainbus)?(\/checkpoints)?$/)?.[1].replace("forked from ", "")} at step ${whole(step)}`
    : Object.hasOwn(CHANGES, kind) && CHANGES[kind]);
  return [...new Set(run.marks.map(tag).filter(Boolean))];
}

// As many digits as it takes to tell a column's values apart, and at least the usual six.
function digitsFor(values) {
  const distinct = [...new Set(values.filter((value) => typeof value === "number"))];
  return [6, 7, 8].find((digits) => new Set(distinct.map((value) => brief(value, digits))).size === distinct.length) ?? 6;
}

// A column has an id for the address, a title, each run's value, and perhaps a better direction.
// The filter knows them all. The table has those that are `isShown`.
function columnsOf(runs) {
  const modes = Object.assign({}, ...runs.map((run) => run.modes));
  const [isWide, hasBests] = [Boolean(view.get("wide")), keysOf(runs, "bests").length > 0];
  const readable = runs.filter((run) => run.status !== "damaged");
  const compared = readable.filter(isTicked).length > 1 ? readable.filter(isTicked) : readable;
  const setting = (id, title, value) => ({ id, title, value, isShown: new Set(compared.map((run) => JSON.stringify(value(run)))).size > 1 });
  const scores = (field, word, isShown) => keysOf(runs, field).map((metric) => ({
    id: `${word} ${metric}`, isShown: isShown(metric), falls: modes[metric] !== "min",
    value: (run) => (metric in run[field] ? asNumber(run[field][metric].value ?? run[field][metric]) : undefined),
    best: field === "bests" ? (run) => run.bests[metric] : null,
  }));
  return [
    { id: "run", isShown: true, value: (run) => run.name },
    ...scores("bests", "best", () => true),
    ...keysOf(runs, "config").map((key) => setting(`config ${key}`, key, (run) => run.config[key])),
    ...scores("scores", "score", () => true),
    setting("commit", "commit", (run) => run.commit || undefined),
    { id: "step", isShown: true, value: (run) => run.step },
    { id: "status", isShown: isWide, value: (run) => run.status },
    ...scores("last", "last", (metric) => isWide || (!hasBests && metric === "train/loss")),
  ].map((column) => ({ title: column.id, digits: digitsFor(runs.map(column.value)), ...column }));
}

// The best comes first, by the exact values. A run without a value comes last either way.
function sortedBy(column, runs, reversed) {
  const isKnown = (run) => column.value(run) != null && !Number.isNaN(column.value(run));
  const order = (a, b) => (typeof a === "number" && typeof b === "number" ? a - b : natural(brief(a), brief(b)));
  const sign = Boolean(column.falls) === reversed ? 1 : -1;
  const known = runs.filter(isKnown).sort((a, b) => sign * order(column.value(a), column.value(b)));
  return [...known, ...runs.filter((run) => !isKnown(run))];
}

function nameCell(run) {
  const tick = make("input", { type: "checkbox", checked: isTicked(run), onchange: () => toggleRun(run), "aria-label": `Show ${run.name}` });
  const link = make("a", { href: `#${view.with({ run: run.name, full: "" })}`, title: run.name }, shortened(run.name));
  const status = [make("span", { className: run.status, title: run.words }, shortened(run.words, 70)), tagsOf(run).map((tag) => ` · ${tag}`)];
  return make("td", {},
    make("div", { className: "name" }, tick, swatch(pen(run.number)), link),
    make("div", { className: "status" }, status, run.report && [" · ", make("a", { href: run.report }, "report")]));
}

function valueCell(column, run) {
  const [text, isTop] = [brief(column.value(run), column.digits), column.top === run];
  const inherited = column.best?.(run)?.inherited && make("div", { className: "status" }, "inherited from its parent");
  return make("td", { key: column.id }, make("span", { className: isTop ? "top" : "", title: isTop ? "The best" : "" }, text, isTop && " ★"), inherited);
}

function light(name) {
  page.lit = name;
  for (const chart of onScreen) chart.draw();
}

// A column that the list's edge would cut is not drawn until it is scrolled into view.
function hideCutColumns() {
  const list = byId("run-table");
  const edge = list.parentNode.getBoundingClientRect().left + list.parentNode.clientWidth + 1;
  const boxes = [...list.querySelectorAll("th")].map((cell) => cell.getBoundingClientRect());
  const cut = boxes.slice(1).filter((box) => box.right > edge && box.left > boxes[0].right + 1);
  list.style.clipPath = cut.length ? `inset(0 ${boxes.at(-1).right - cut[0].left}px 0 0)` : "";
  patch(byId("more-columns"), cut.length > 0 && `Scroll sideways for ${cut.length} more →`);
}

function showRunList(all, { passing, problem }) {
  const sorted = all.find(({ id }) => id === view.get("sort")) ?? all[0];
  const [columns, reversed] = [all.filter((column) => column.isShown || column === sorted), Boolean(view.get("reverse"))];
  for (const column of columns.filter(({ best }) => best)) {
    [column.top] = sortedBy(column, passing.filter((run) => column.best(run) && !column.best(run).inherited), false);
  }
  const header = columns.map((column) => {
    const falls = Boolean(column.falls) !== reversed;
    const sort = () => view.set({ sort: column.id, reverse: column === sorted && !reversed ? 1 : "" });
    const title = `${column.title}${column !== sorted ? "" : falls ? "\u00a0↓" : "\u00a0↑"}`;
    const order = column !== sorted ? "none" : falls ? "descending" : "ascending";
    return make("th", { key: column.id, scope: "col", "aria-sort": order }, button(title, sort));
  });
  const rows = sortedBy(sorted, passing, reversed).map((run) => make("tr",
    { key: run.name, "data-run": run.name, onpointerenter: (event) => event.pointerType === "touch" || light(run.name), onpointerleave: () => light(null) },
    nameCell(run), columns.slice(1).map((column) => valueCell(column, run))));
  patch(byId("run-table"), make("thead", {}, make("tr", {}, header)), make("tbody", {}, rows));
  const left = passing.length < page.runs.length ? ` The filter leaves out ${page.runs.length - passing.length}. ${problem}` : "";
  const none = page.isReading ? "Reading the runs…" : "No run has started under this folder yet.";
  patch(byId("run-count"), page.runs.length ? `${page.shown.length} of ${page.runs.length} runs are drawn.${left}` : none);
  hideCutColumns();
}
