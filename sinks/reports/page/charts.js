// All charts, in groups. Only those on the screen get their lines.

const FEW_METRICS = 8; // So few make one group.
const FIRST_OF_A_GROUP = 24;
const charts = new Map();
const onScreen = new Set();
const watcher = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) {
    const chart = charts.get(target.dataset.metric);
    if (isIntersecting) onScreen.add(chart.update() && chart);
    else onScreen.delete(chart);
  }
}, { rootMargin: "300px" });
let chartsLaidOut = "";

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
  const first = [...runs.flatMap((run) => Object.keys(run.monitors)), "train/loss"];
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
  const shown = metrics.filter((metric, n) => isWhole || n < FIRST_OF_A_GROUP || metric === view.get("full"));
  const onclick = () => (view.toggle("closed", name), false);
  return make("details", { open: !view.all("closed").includes(name) },
    make("summary", { onclick, "data-focus": name }, `${name} (${metrics.length})`),
    make("div", { className: "grid" }, shown.map((metric) => chartOf(metric).element)),
    shown.length < metrics.length && make("p", {}, button(`Show the other ${whole(metrics.length - shown.length)}`, () => view.toggle("whole", name))));
}

function keyToCharts() {
  const kinds = new Set(page.shown.flatMap((run) => run.marks.map((mark) => markOf(mark.kind).join(" "))));
  const found = page.shown.some((run) => Object.keys(run.bests).length) ? ["★ best", ...kinds] : [...kinds];
  if (view.get("x") === "time") found.push("Time is that of all attempts, between readings of the clock.");
  const lacking = page.shown.filter((run) => run.metrics.length && !axisOf(run)).length;
  if (lacking) found.push(`${lacking} of the runs cannot be shown by ${view.get("x")}.`);
  const matrices = new Set(page.shown.flatMap((run) => run.matrices));
  if (matrices.size) found.push(`The cells of ${[...matrices].join(", ")} are a picture on each run's page.`);
  return found.join(" · ");
}

function showCharts() {
  const groups = groupedMetrics();
  const full = view.get("full");
  const isFolded = groups.some(([, metrics]) => metrics.indexOf(full) >= FIRST_OF_A_GROUP);
  const layout = JSON.stringify([groups, view.all("whole"), view.all("closed"), isFolded]);
  if (layout !== chartsLaidOut) {
    const empty = hint(view.get("search") ? "No metric has that in its name." : "Nothing has been logged yet.");
    refill(byId("charts"), groups.length ? groups.map(groupElement) : empty);
    chartsLaidOut = layout;
  }
  byId("key").textContent = keyToCharts();
  for (const chart of charts.values()) {
    if (onScreen.has(chart) || chart.metric === full || chart.element.classList.contains("full")) chart.update();
  }
}
