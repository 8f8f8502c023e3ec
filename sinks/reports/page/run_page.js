// What one run's page has besides the charts.

const runPage = { name: null, version: null, details: null, media: new Map(), mediaBox: make("div") };
const section = (title, ...parts) => (parts.some(Boolean) ? [make("h2", {}, title), ...parts] : []);
const factsOf = (header, rows) => rows.length > 0 && table(header, rows);

function headline(run) {
  if (run.status === "damaged") return make("p", { className: "headline damaged" }, run.words);
  const total = run.total ? ` of ${whole(run.total)}` : "";
  const state = `${run.status[0].toUpperCase()}${run.status.slice(1)} at step ${whole(run.step)}${total}, epoch ${run.epoch}`;
  const why = run.words.replace(new RegExp(`^${run.status}:? ?`), "").replace(/^\((.*)\)$/s, "$1");
  return make("p", { className: `headline ${run.status}` }, state, why && ` · ${why}`, run.pace && ` (${run.pace})`);
}

function bestsOf(run) {
  const bests = Object.entries(run.bests).map(([metric, { value, step, epoch, inherited }]) => make("div", {},
    `★ Best ${metric} `, make("b", {}, brief(value, 6)), ` at step ${whole(step)}, epoch ${epoch}`, inherited && ", inherited from its parent"));
  return [...bests, ...Object.entries(run.scores).map(([name, value]) => make("div", {}, `Score ${name} `, make("b", {}, brief(value, 6))))];
}

function failuresOf({ failures, attempts }) {
  return failures.map(([attempt, step, traceback]) => make("details", { open: attempt === attempts },
    make("summary", {}, `Attempt ${attempt} failed after step ${whole(step)}`), make("pre", { tabIndex: 0 }, traceback)));
}

function timeOf({ headline: words, remedy, causes }) {
  const bar = (share) => [make("span", { className: "share", style: `width: ${share * 90}px` }), ` ${(share * 100).toFixed(1)}%`];
  const rows = causes.map(([cause, seconds, share]) => [cause, duration(seconds), bar(share)]);
  return [make("p", {}, `${words}. ${remedy}`), factsOf(["lost to", "time", "share"], rows)];
}

function showDetails(run, details) {
  const happened = run.marks.map(({ step, kind, text }) => [whole(step), markOf(kind).join("\u00a0"), text]);
  refill(byId("above"), headline(run), bestsOf(run), details && failuresOf(details));
  if (!details) return refill(byId("below"));
  const earlier = details.unmarked > 0 && hint(`journal.jsonl has ${whole(details.unmarked)} earlier changes too.`);
  const events = make("div", {}, section("What happened", factsOf(["step", "kind", "what"], happened), earlier));
  const facts = make("div", {},
    section("Where the time went", ...(details.time ? timeOf(details.time) : [])),
    section("Checkpoints", factsOf(["file", "MB"], details.checkpoints.map(([name, size]) => [name, brief(size / 1e6, 3)]))),
    section("Config", factsOf(null, Object.entries(run.config).map(([name, value]) => [name, brief(value, 8)]))),
    section("Setup", factsOf(null, Object.entries(details.setup))));
  // The media stay in place, so that a slider can be dragged while a live run goes on.
  if (!runPage.mediaBox.isConnected) return refill(byId("below"), events, runPage.mediaBox, facts);
  runPage.mediaBox.previousSibling.replaceWith(events);
  runPage.mediaBox.nextSibling.replaceWith(facts);
}

function showMedia(run, media) {
  if (media.length && !runPage.media.size) runPage.mediaBox.append(make("h2", {}, "Images, text and samples"));
  for (const each of media) {
    if (!runPage.media.has(each.id)) {
      runPage.media.set(each.id, new Media(run, each.id));
      runPage.mediaBox.append(runPage.media.get(each.id).element);
    }
    runPage.media.get(each.id).show(each, run);
  }
}

async function showRunPage() {
  const { run } = page;
  if (runPage.name !== run?.name) {
    Object.assign(runPage, { name: run?.name, version: null, details: null, media: new Map(), mediaBox: make("div") });
    for (const id of ["above", "below"]) refill(byId(id));
  }
  if (run && runPage.version !== run.version) {
    runPage.version = run.version;
    const details = run.status === "damaged" ? null : await source.details(run).catch(() => runPage.details);
    if (runPage.name !== run.name || runPage.version !== run.version) return;
    runPage.details = details;
    showDetails(run, details);
    if (details?.elsewhere) refill(runPage.mediaBox, hint("Its images, text and samples are in its own report, which `trainbus report` makes, and in `trainbus serve`."));
  }
  if (run && runPage.details) showMedia(run, runPage.details.media);
}
