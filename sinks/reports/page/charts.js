// All charts, in groups. Only those on the screen get their lines.

const FEW_METRICS = 8; // So few make one group.
const FIRST_OF_A_GROUP = 24;
const MOST_IN_A_LEGEND = 20;
const charts = new Map();
const onScreen = new Set();
const watcher = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) {
    const chart = charts.get(target.dataset.metric);
    if (isIntersecting) onScreen.add(chart.update() && chart);
    else onScreen.delete(chart);
  }
}, { rootMargin: "300px" });

function chartOf(metric) {
  if (!charts.has(metric)) {
    charts.set(metric, new Chart(metric));
    watcher.observe(charts.get(metric).element);
  }
  return charts.get(metric);
}

function groupedMetrics() {
  const runs = page.run ? [page.run] : page.runs;
  const words = view.get("search").toLowerCase().split(/\s+/);
  const first = [...runs.flatMap((run) => Object.keys({ ...run.monitors, ...run.bests })), "train/loss"];
  const logged = new Set(runs.flatMap((run) => run.metrics));
  const groups = new Map([["Main", []]]);
  for (const metric of new Set([...first.filter((each) => logged.has(each)), ...logged])) {
    if (!words.every((word) => metric.toLowerCase().includes(word))) continue;
    const isMain = first.includes(metric) || metric === "lr" || logged.size <= FEW_METRICS;
    const group = isMain ? "Main" : metric.includes("/") ? metric.split("/")[0] : "Other";
    if (!groups.has(group)) groups.set(group, []);
    groups.get(group).push(metric);
  }
  return [...groups].filter(([, metrics]) => metrics.length).sort((a, b) => (b[0] === "Main") - (a[0] === "Main") || a[1].length - b[1].length);
}

function groupElement([name, metrics]) {
  const isWhole = view.all("whole").includes(name);
  const shown = metrics.filter((metric, n) => isWhole || n < FIRST_OF_A_GROUP);
  const onclick = () => (view.toggle("closed", name), false);
  return make("details", { key: name, open: !view.all("closed").includes(name) },
    make("summary", { onclick }, `${name} (${metrics.length})`),
    make("div", { className: "grid" }, shown.map((metric) => chartOf(metric).element)),
    shown.length < metrics.length && make("p", {}, button(`Show the other ${whole(metrics.length - shown.length)}`, () => view.toggle("whole", name))));
}

// One legend serves all charts.
function legend() {
  const entry = (name, linePen) => button([swatch(linePen), shortened(name)], () => view.toggle("hide", name),
    { key: name, "aria-pressed": !view.all("hide").includes(name), title: `Hide or show ${name}` });
  if (page.run) {
    const pairs = page.run.validated.some((metric) => !metric.startsWith("train/") && page.run.metrics.includes(metric.replace(/^[^/]+\//, "train/")));
    return pairs && entry(TRAINING, TRAINING_PEN);
  }
  const isCrowded = page.shown.length > MOST_IN_A_LEGEND;
  const runs = isCrowded ? page.shown.filter((run) => view.all("hide").includes(run.name)) : page.shown;
  return [runs.map((run) => entry(run.name, pen(run.number))), isCrowded && hint("The colours are in the list of runs.")];
}

function zoomButtons() {
  const disabled = !view.zoom;
  return make("span", { className: "zooming" },
    button("◀", () => view.pan(-0.5), { disabled, "aria-label": "Pan left" }),
    button("▶", () => view.pan(0.5), { disabled, "aria-label": "Pan right" }),
    button("Zoom out", () => view.zoomOut(), { disabled: disabled && !view.yZooms.length }));
}

function keyToCharts() {
  const kinds = new Set(page.shown.flatMap((run) => run.marks.map((mark) => markOf(mark.kind).join(" "))));
  const found = page.shown.some((run) => Object.keys(run.bests).length) ? ["★ best", ...kinds] : [...kinds];
  if (view.get("x") === "time") found.push("Time is that of all attempts, between readings of the clock.");
  const lacking = page.shown.filter((run) => run.metrics.length && !axisOf(run)).length;
  if (lacking) found.push(`${lacking} of the runs cannot be shown by ${view.get("x")}.`);
  if (page.run?.skipped) {
    found.push(`To end the run quickly, this page passed over ${whole(page.run.skipped)} training rows of the log, so it may lack a spike. \`trainbus report\` reads them all.`);
  }
  const matrices = new Set(page.shown.flatMap((run) => run.matrices));
  if (matrices.size) found.push(`The cells of ${[...matrices].join(", ")} are a picture on each run's page.`);
  return found.join(" · ");
}

function showCharts() {
  const groups = groupedMetrics();
  const empty = hint(view.get("search") ? "No metric has that in its name." : "Nothing has been logged yet.");
  patch(byId("charts"), groups.length ? groups.map(groupElement) : empty);
  patch(byId("zooming"), zoomButtons());
  patch(byId("legend"), legend());
  patch(byId("key"), keyToCharts());
  for (const chart of onScreen) chart.update();
}
