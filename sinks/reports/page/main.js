// Ties the page together: the controls, and for a server, asking what is new.

const POLL_MILLISECONDS = 500;
const page = { runs: [], shown: [], run: null, lit: null };
const folderTitle = document.title;

function render() {
  const isLone = embedded.lone && page.runs.length === 1;
  const before = page.run?.name;
  page.run = isLone ? page.runs[0] : page.runs.find((run) => run.name === view.get("run"));
  page.shown = page.run ? [page.run] : page.runs.filter((run) => isTicked(run) && passesFilter(run));
  if (page.run?.name !== before) {
    page.lit = null;
    scrollTo(0, 0);
  }
  document.title = document.querySelector("h1").textContent = page.run && !isLone ? page.run.name : folderTitle;
  document.documentElement.dataset.theme = view.get("theme");
  Object.assign(byId("back"), { hidden: !page.run || isLone, href: `#${view.with({ run: "", full: "" })}` });
  byId("runs").hidden = Boolean(page.run);
  byId("layout").classList.toggle("wide", Boolean(view.get("wide")));
  byId("widen").setAttribute("aria-pressed", Boolean(view.get("wide")));
  byId("zoom-out").hidden = !view.zoom;
  for (const name of ["filter", "search"]) if (byId(name).value !== view.get(name)) byId(name).value = view.get(name);
  byId("axis").value = view.get("x") || "step";
  byId("smoothing").value = byId("smoothing").nextElementSibling.value = view.get("smooth") || 0;
  if (!page.run) showRunList();
  showRunPage();
  showCharts();
}

function connectControls() {
  for (const name of ["filter", "search"]) byId(name).oninput = ({ target }) => view.set({ [name]: target.value });
  byId("axis").onchange = ({ target }) => view.set({ x: target.value === "step" ? "" : target.value, zoom: [] });
  byId("smoothing").oninput = ({ target }) => view.set({ smooth: Number(target.value) || "" });
  byId("zoom-out").onclick = () => view.set({ zoom: [] });
  byId("tick-all").onclick = () => view.set({ only: "", on: [], off: [] });
  byId("tick-none").onclick = () => view.set({ only: 1, on: [], off: [] });
  byId("widen").onclick = () => view.set({ wide: view.get("wide") ? "" : 1 });
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  byId("theme").onclick = () => view.set({ theme: (view.get("theme") || (prefersDark.matches && "dark")) === "dark" ? "light" : "dark" });
  addEventListener("keydown", ({ key }) => key === "Escape" && view.get("full") && view.set({ full: "" }));
  addEventListener("scroll", () => (byId("tip").hidden = true), { passive: true });
  prefersDark.onchange = render;
  new ResizeObserver(() => onScreen.forEach((chart) => chart.draw())).observe(byId("charts"));
  view.onchange = render;
}

// A list that is rebuilt between a press and its release would lose the click.
let isPressed = false;
addEventListener("pointerdown", ({ target }) => (isPressed = target.tagName !== "CANVAS"));
for (const kind of ["pointerup", "pointercancel", "change"]) addEventListener(kind, () => setTimeout(() => (isPressed = false)));

async function refresh() {
  try {
    const runs = isPressed ? null : await source.runs();
    if (runs) {
      page.runs = runs;
      render();
    }
    if (source.isLive) Object.assign(byId("made"), { className: "", textContent: `Live, as of ${new Date().toLocaleString()}` });
  } catch (error) {
    const words = byId("made").textContent.replace("Live,", "The server does not answer. This is");
    Object.assign(byId("made"), { className: "lost", textContent: words });
    if (!(error instanceof TypeError && error.message.match(/fetch|load/i))) reportError(error);
  }
  if (source.isLive) setTimeout(refresh, POLL_MILLISECONDS);
}

connectControls();
refresh();
