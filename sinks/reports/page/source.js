// Where the numbers come from: the saved page itself, or the server that sent it.

const embedded = JSON.parse(byId("data").textContent);

const savedSource = {
  isLive: false,
  news: async () => ({ runs: embedded.runs, late: [] }),
  curves: async (metric, wanted) => wanted.map(({ run }) => embedded.curves[run.name][metric]),
  details: async (run) => embedded.details[run.name],
  differences: async (run, other) => embedded.differences[run.name]?.[other.name] ?? null,
  item: async (run, { file }) => embedded.items[file] ?? null,
};

const [NEWS_SECONDS, DATA_SECONDS] = [4, 60];
const serverKey = new URLSearchParams(location.search).get("key");
const addressOf = (path, fields) => `${path}?${new URLSearchParams({ ...fields, key: serverKey })}`;

async function ask(path, fields, seconds) {
  const answer = await fetch(addressOf(path, fields), { signal: AbortSignal.timeout(seconds * 1000) });
  if (!answer.ok) throw Object.assign(new Error(await answer.text()), { status: answer.status });
  return answer.json();
}

// A browser opens few connections to a server. Data takes turns on three, so the news get through.
const lanes = [1, 2, 3].map(() => Promise.resolve());

function askInTurn(path, fields) {
  const answer = lanes.shift().then(() => ask(path, fields, DATA_SECONDS));
  lanes.push(answer.catch(() => (page.mustRetry = true)));
  return answer;
}

// Each start of the server has a new key. So all that a page has ever been told is from one server.
const liveSource = {
  isLive: true,
  known: new Map(),
  since: 0,
  runs: [],

  // `runs` stays the same list until something has changed.
  async news() {
    const news = await ask("runs", { since: this.since }, NEWS_SECONDS);
    for (const run of news.changed) this.known.set(run.name, run);
    if (news.version !== this.since) this.runs = news.names.map((name) => this.known.get(name));
    this.since = news.version;
    return { runs: this.runs, late: news.late, isReading: news.reading };
  },

  curves(metric, wanted, points, smoothing) {
    const runs = wanted.map(({ run, range }) => [run.number, ...(range ?? [])].join(":")).join(",");
    return askInTurn("curves", { metric, runs, points, smoothing });
  },

  details: (run) => askInTurn("details", { run: run.number }),
  differences: (run, other) => askInTurn("differences", { run: run.number, other: other.number }),

  async item(run, { file, stamp }, sample) {
    const fields = { run: run.number, file, stamp, ...(sample != null && { sample }) };
    return file.endsWith(".png") ? { image: addressOf("media", fields) } : askInTurn("media", fields);
  },
};

const source = embedded.runs ? savedSource : liveSource;
const slots = new Map();

// Gives the `value` that `load` last gave under this name, or its `error`. If `stamp` has changed,
// it loads again and the page is rendered afterwards. The old value stays on the page until then.
function loaded(name, stamp, load) {
  if (!slots.has(name)) slots.set(name, {});
  const slot = slots.get(name);
  if (!slot.isBusy && (slot.stamp !== stamp || (slot.error && slot.tried !== page.retries))) {
    Object.assign(slot, { isBusy: true, stamp, tried: page.retries });
    load().then((value) => ({ value, error: null }), (error) => ({ error })).then((outcome) => {
      Object.assign(slot, outcome, { isBusy: false });
      renderSoon();
    });
  }
  return slot;
}

const staleNote = (error) => error && make("p", { className: "hint failed" }, "This is not up to date: the server did not send it.");
