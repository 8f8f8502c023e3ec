// Where the numbers come from: the saved page itself, or the server that sent it.

const embedded = JSON.parse(byId("data").textContent);

const savedSource = {
  isLive: false,
  runs: async () => embedded.runs,
  curves: async (metric, wanted) => wanted.map(({ run }) => embedded.curves[run.name][metric]),
  details: async (run) => embedded.details[run.name],
  item: async (run, file) => embedded.items[file] ?? null,
};

async function ask(path, fields) {
  const answer = await fetch(`${path}?${new URLSearchParams(fields)}`);
  if (!answer.ok) throw new Error(await answer.text());
  return answer.json();
}

const liveSource = {
  isLive: true,
  known: new Map(),
  since: "",

  // Gives null if nothing has changed.
  async runs() {
    const news = await ask("runs", { since: this.since });
    if (news.version === this.since) return null;
    for (const run of news.changed) this.known.set(run.name, run);
    this.since = news.version;
    this.isReading = news.reading;
    return news.names.map((name) => this.known.get(name));
  },

  curves(metric, wanted, points) {
    const runs = wanted.map(({ run, range }) => [run.number, ...(range ?? [])].join(":")).join(",");
    return ask("curves", { metric, runs, points });
  },

  details: (run) => ask("details", { run: run.number }),

  async item(run, file, stamp) {
    const fields = { run: run.number, file, stamp };
    return file.endsWith(".png") ? { image: `media?${new URLSearchParams(fields)}` } : ask("media", fields);
  },
};

const source = embedded.runs ? savedSource : liveSource;
