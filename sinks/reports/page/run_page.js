// What stands above and below the charts: one run's page, or what differs between two runs.

const section = (title, ...parts) => parts.some(Boolean) && make("section", {}, make("h2", {}, title), parts);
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
    `★ Best ${metric} `, make("b", {}, brief(asNumber(value))), ` at step ${whole(step)}, epoch ${epoch}`, inherited && ", inherited from its parent",
    !(metric in run.monitors) && `. The run has no monitor, so this is the ${run.modes[metric] === "min" ? "lowest" : "highest"} value.`));
  return [bests, Object.entries(run.scores).map(([name, value]) => make("div", {}, `Score ${name} `, make("b", {}, brief(asNumber(value)))))];
}

// The last attempt's traceback starts open. From then on, only the reader opens and shuts it.
function failuresOf({ failures, attempts }) {
  return failures.map(([attempt, step, traceback]) => {
    const onpatch = (details) => (details.startsOpen ??= details.open = attempt === attempts);
    return make("details", { key: attempt, onpatch },
      make("summary", {}, `Attempt ${attempt} failed after step ${whole(step)}`), make("pre", { tabIndex: 0 }, traceback));
  });
}

function timeOf({ headline: words, remedy, causes }) {
  const bar = (share) => make("span", { className: "share" }, make("span", { style: `width: ${share * 90}px` }), ` ${(share * 100).toFixed(1)}%`);
  const rows = causes.map(([cause, seconds, share]) => [cause, duration(seconds).replace(" ", "\u00a0"), bar(share)]);
  return [make("p", {}, `${words}. ${remedy}`), factsOf(["lost to", "time", "share"], rows)];
}

function factsOfRun(run, details) {
  const happened = run.marks.map(({ step, kind, text }) => [whole(step), markOf(kind).join("\u00a0"), text]);
  const earlier = details.unmarked > 0 && hint(`journal.jsonl has ${whole(details.unmarked)} earlier changes too.`);
  return [
    section("Images, text and samples", mediaOf(run, details.media),
      details.elsewhere && hint("They are in the run's own report, which `trainbus report` makes, and in `trainbus serve`.")),
    section("What happened", factsOf(["step", "kind", "what"], happened), earlier),
    make("div", { className: "grid" },
      section("Where the time went", details.time && timeOf(details.time)),
      section("Config", factsOf(null, Object.entries(run.config).map(([name, value]) => [name, make("span", { title: brief(value, 17) }, brief(value))]))),
      section("Setup", factsOf(null, Object.entries(details.setup).map(([title, text]) => [title, brief(text)]))),
      section("Checkpoints", factsOf(["file", "MB"], details.checkpoints.map(([name, size]) => [name, brief(size / 1e6, 3)])))),
  ];
}

// Gives the run's details, once they have come.
function showRunPage(run) {
  const { value: details, error } = run.status === "damaged" ? {} : loaded("details", run.version, () => source.details(run));
  const origin = [...tagsOf(run), ...(run.commit ? [`commit ${run.commit}`] : [])];
  patch(byId("above"), headline(run), bestsOf(run), origin.length > 0 && hint(origin.join(" · ")), staleNote(error), details && failuresOf(details));
  patch(byId("below"), details && factsOfRun(run, details));
  return details;
}

function differencesOf(one, other) {
  const { value: lines, error } = loaded(`${one.name}\n${other.name}`, `${one.version} ${other.version}`, () => source.differences(one, other));
  return make("details", { id: "differences", open: true },
    make("summary", {}, `What differs: ${shortened(one.name)} → ${shortened(other.name)}`),
    lines && table(null, lines), staleNote(error),
    lines === null && hint("This pair is left out, to keep the page small. `trainbus diff` and `trainbus serve` have it."));
}

function showAroundTheList() {
  const isMissing = view.get("run") && !page.isReading;
  const isPair = page.shown.length === 2 && page.shown.every((run) => run.status !== "damaged");
  patch(byId("above"),
    isMissing && make("p", { className: "headline failed" }, `There is no run called ${view.get("run")} here.`),
    isPair && differencesOf(...page.shown));
  patch(byId("below"));
}
