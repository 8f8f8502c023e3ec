// Ties the page together: the controls, and for a server, asking what is new and saying if it is live.

const POLL_MILLISECONDS = 500;
const page = { runs: [], shown: [], run: null, lit: null, isReading: true, retries: 0, heardAt: new Date() };
const folderTitle = document.title;
const fullCharts = new Map();

// Describes the whole page anew. `patch` then changes only what differs.
function render() {
  const isLone = embedded.lone && page.runs.length === 1;
  const before = page.run?.name;
  page.run = isLone ? page.runs[0] : page.runs.find((run) => run.name === view.get("run"));
  if (page.run?.name !== before) {
    const best = page.run?.status !== "live" && Object.values(page.run?.bests ?? {})[0];
    Object.assign(page, { lit: null, firstStep: best ? best.step : Infinity });
    slots.clear();
    for (const id of ["above", "below"]) patch(byId(id));
    scrollTo(0, 0);
  }
  showControls(isLone);
  let details;
  if (page.run) {
    page.shown = [page.run];
    details = showRunPage(page.run);
  } else {
    const columns = columnsOf(page.runs);
    const outcome = filtered(page.runs, columns);
    page.shown = outcome.passing.filter(isTicked);
    showRunList(columns, outcome);
    showAroundTheList();
  }
  showCharts();
  showFullSize(details?.media ?? []);
}

let renderTimer;
function renderSoon() {
  renderTimer ??= setTimeout(() => {
    renderTimer = null;
    render();
  });
}

function showControls(isLone) {
  const title = page.run && !isLone ? page.run.name : folderTitle;
  if (document.title !== title) document.title = title;
  patch(document.querySelector("h1"), title);
  document.documentElement.dataset.theme = view.get("theme");
  Object.assign(byId("back"), { hidden: !page.run || isLone, href: `#${view.with({ run: "", full: "" })}` });
  byId("runs").hidden = Boolean(page.run);
  byId("layout").classList.toggle("wide", Boolean(view.get("wide")));
  byId("widen").setAttribute("aria-pressed", Boolean(view.get("wide")));
  const values = { filter: view.get("filter"), search: view.get("search"), axis: view.get("x") || "step", smoothing: String(view.smoothing) };
  for (const [id, value] of Object.entries(values)) if (byId(id).value !== value) byId(id).value = value;
  patch(byId("smoothing").nextElementSibling, view.smoothing);
  byId("outliers").checked = Boolean(view.get("outliers"));
}

// A modal dialog keeps the keyboard inside, and gives it back when it closes.
function showFullSize(media) {
  const [dialog, name] = [byId("full"), view.get("full")];
  const series = media.find(({ id }) => id === name);
  const isChart = !series && page.shown.some((run) => run.metrics.includes(name));
  if (isChart && !fullCharts.has(name)) fullCharts.set(name, new Chart(name, true));
  const chart = isChart && fullCharts.get(name);
  patch(byId("full-content"),
    chart && [make("div", { className: "bar" }, make("div", { className: "legend" }, legend()), zoomButtons()), chart.element],
    series && [sliderOf(page.run, media), figureOf(page.run, series, true)]);
  if (dialog.open !== Boolean(chart || series)) {
    (dialog.open ? document.body : dialog).append(byId("tip"), byId("lost")); // The dialog covers all else.
    if (dialog.open) dialog.close();
    else dialog.showModal();
    if (chart) chart.canvas.focus();
  }
  if (chart) chart.update();
}

function connectControls() {
  for (const name of ["filter", "search"]) byId(name).oninput = ({ target }) => view.set({ [name]: target.value });
  byId("axis").onchange = ({ target }) => view.set({ x: target.value === "step" ? "" : target.value, zoom: [], follow: [] });
  byId("smoothing").oninput = ({ target }) => view.set({ smooth: Number(target.value) || "" });
  byId("outliers").onchange = ({ target }) => view.set({ outliers: target.checked ? 1 : "" });
  byId("tick-all").onclick = () => view.set({ only: "", on: [], off: [] });
  byId("tick-none").onclick = () => view.set({ only: 1, on: [], off: [] });
  byId("widen").onclick = () => view.set({ wide: view.get("wide") ? "" : 1 });
  byId("run-table").parentNode.onscroll = hideCutColumns;
  byId("full").oncancel = () => (view.toggleFull(view.get("full")), false);
  byId("new-address").oninput = ({ target }) => {
    const [, key] = target.value.match(/key=(\w{32})/) ?? [];
    if (key) location.search = `key=${key}`;
  };
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  byId("theme").onclick = () => view.set({ theme: (view.get("theme") || (prefersDark.matches && "dark")) === "dark" ? "light" : "dark" });
  addEventListener("scroll", () => (byId("tip").hidden = true), { passive: true });
  addEventListener("resize", renderSoon);
  new ResizeObserver(() => onScreen.forEach((chart) => chart.draw())).observe(byId("charts"));
  prefersDark.onchange = view.onchange = render;
}

// With no `trouble`, the page is live.
function showLiveness(trouble, needsKey = false) {
  document.body.classList.toggle("lost", Boolean(trouble));
  patch(byId("made"), trouble ? "Not live" : page.isReading ? "Reading the runs…" : "Live");
  patch(byId("lost").firstElementChild, trouble && `Not live. ${trouble}`);
  byId("lost").hidden = !trouble;
  byId("new-address").hidden = !needsKey;
}

async function refresh() {
  const asOf = `This page is as of ${page.heardAt.toLocaleString()}.`;
  let news;
  try {
    news = await source.news();
  } catch ({ status }) {
    const restarted = "The server has been restarted, with a new key. Open the address that it printed, or paste it here to keep this view.";
    return showLiveness(`${status === 403 ? restarted : "The server does not answer."} ${asOf}`, status === 403);
  }
  try {
    if (news.runs !== page.runs || news.isReading !== page.isReading || page.mustRetry) {
      Object.assign(page, { runs: news.runs, isReading: news.isReading, mustRetry: false, retries: page.retries + 1 });
      render();
    }
  } catch (error) {
    page.mustRetry = true;
    showLiveness(`The runs cannot be shown (${error}). ${asOf}`);
    return reportError(error);
  }
  page.heardAt = new Date();
  if (source.isLive) showLiveness(news.late.length > 0 && `The server is still reading ${news.late.join(", ")}.`);
}

connectControls();
await refresh();
while (source.isLive) {
  await new Promise((wake) => setTimeout(wake, POLL_MILLISECONDS));
  await refresh();
}
