// One metric's chart: getting its lines, and what the pointer and the keys do there.

const MOST_IN_A_LEGEND = 12;
const MOST_IN_A_TIP = 12;

class Chart {
  constructor(metric) {
    this.metric = metric;
    this.fetched = new Map();
    this.lines = [];
    this.canvas = make("canvas", { tabIndex: 0, role: "img", "aria-label": `${metric}. The arrow keys read its values.` });
    this.logButton = button("log", () => view.toggle("log", metric), { "aria-label": `Log scale for ${metric}` });
    this.fullButton = button("full size", () => this.toggleFull());
    this.legend = make("div", { className: "legend" });
    this.note = hint();
    const caption = make("figcaption", {}, make("b", {}, metric), this.logButton, this.fullButton);
    this.element = make("figure", { className: "chart", "data-metric": metric }, caption, this.canvas, this.legend, this.note);
    this.listen();
  }

  toggleFull() {
    view.set({ full: view.get("full") === this.metric ? "" : this.metric });
  }

  // A run's own page lays the training curve under the validation's of the same name.
  wanted() {
    const training = this.metric.replace(/^[^/]+\//, "train/");
    const pairs = page.run && page.run.validated.includes(this.metric) && training !== this.metric;
    const metrics = pairs ? [training, this.metric] : [this.metric];
    return page.shown.flatMap((run) => metrics.filter((metric) => run.metrics.includes(metric) && axisOf(run)).map((metric) => {
      const range = source.isLive && view.zoom?.map((x) => Math.round(axisOf(run).step(x)));
      return { run, metric, range: range || null, key: `${run.name}\n${metric}`, stamp: `${run.version} ${range}` };
    }));
  }

  // Only one request at a time. What has changed meanwhile is asked for afterwards.
  async update() {
    if (this.isBusy) return void (this.isStale = true);
    [this.isBusy, this.isStale] = [true, false];
    const wanted = this.wanted();
    const points = Math.min(Math.max(Math.round(20_000 / wanted.length), 200), 4000);
    const missing = wanted.filter(({ key, stamp }) => this.fetched.get(key)?.stamp !== `${stamp} ${points}`);
    try {
      for (const metric of new Set(missing.map((each) => each.metric))) {
        const some = missing.filter((each) => each.metric === metric);
        const curves = await source.curves(metric, some, points);
        some.forEach(({ key, stamp }, n) => this.fetched.set(key, { stamp: `${stamp} ${points}`, curve: curves[n] }));
      }
    } catch {
      // The header says that the server is gone, and the chart keeps what it has.
    }
    this.isBusy = false;
    if (this.isStale) return this.update();
    this.show(wanted.filter(({ key }) => this.fetched.get(key)?.curve));
  }

  lineOf({ run, metric, key }) {
    const { curve } = this.fetched.get(key);
    const { place } = axisOf(run);
    const [ys, weight, best] = [curve.values.map(asNumber), Number(view.get("smooth")), run.bests[metric]];
    const label = page.run ? metric : run.name;
    const means = curve.means?.map(asNumber) ?? ys;
    return {
      run, curve, ys, label,
      isHidden: Boolean(page.run) && view.all("hide").includes(`${label} in ${this.metric}`),
      pen: pen(page.run ? Number(metric !== this.metric ? 9 : 0) : run.number),
      xs: curve.steps.map(place),
      smooth: weight > 0 && weight < 1 ? smoothed(means, weight ** Math.max(curve.count / ys.length, 1)) : null,
      best: best && [place(best.step), asNumber(best.value)],
      marks: metric === this.metric ? run.marks.map((mark) => ({ ...mark, x: place(mark.step) })) : [],
    };
  }

  show(wanted) {
    const all = wanted.map((each) => this.lineOf(each));
    this.lines = all.filter((line) => !line.isHidden);
    const [log, isFull] = [view.all("log").includes(this.metric), view.get("full") === this.metric];
    this.element.classList.toggle("full", isFull);
    this.fullButton.textContent = isFull ? "close" : "full size";
    this.logButton.setAttribute("aria-pressed", log);
    const entries = all.length > 1 && (all.length <= MOST_IN_A_LEGEND || isFull) ? all : [];
    refill(this.legend, entries.map((line) => button(
      [swatch(line.pen), line.label],
      () => (page.run ? view.toggle("hide", `${line.label} in ${this.metric}`) : toggleRun(line.run)),
      { "aria-pressed": !line.isHidden, "data-focus": line.label, title: "Hide or show this line" },
    )));
    this.draw();
    this.note.textContent = this.notes(log, all.length > MOST_IN_A_LEGEND && !isFull).join(" ");
    this.element.dataset.lines = this.lines.length;
  }

  draw() {
    const log = view.all("log").includes(this.metric);
    this.frame = plot(this.canvas, this.lines, { zoom: view.zoom, log, lit: page.lit });
    const context = this.canvas.getContext("2d");
    const band = this.frame && (this.dragged ?? (this.cursor != null && [this.cursor, this.cursor]));
    if (!band) return;
    const [from, to] = band.map(this.frame.x).sort((a, b) => a - b);
    [context.globalAlpha, context.fillStyle] = [0.3, "#888"];
    context.fillRect(from, this.frame.top, Math.max(to - from, 1.5), this.frame.bottom - this.frame.top);
  }

  notes(log, lacksLegend) {
    const values = this.lines.flatMap((line) => line.ys);
    const rows = this.lines.reduce((sum, line) => sum + line.curve.count, 0);
    const found = [];
    if (values.length && !values.some(Number.isFinite)) found.push("Every value is NaN or infinite.");
    else if (!this.frame) found.push(this.lines.length ? "No value lies in this range." : "No line is shown.");
    else if (!values.every(Number.isFinite)) found.push("× is a NaN or an infinity.");
    if (log && values.some((value) => value <= 0)) found.push("The log scale leaves out 0 and below.");
    if (rows > values.length) {
      const rest = source.isLive ? "Zoom in for the rest." : "log.jsonl and `trainbus serve` have the rest.";
      found.push(`Thinned to the highs and lows: ${whole(values.length)} of ${whole(rows)} rows. ${rest}`);
    }
    if (lacksLegend) found.push("The colours are in the list of runs.");
    return found;
  }

  // Shows the values nearest to a place on the x-axis. `pixel` is the pointer's height, if it has one.
  read(x, pixel) {
    if (!this.frame) return;
    const nearest = (xs) => xs.reduce((found, each, n) => (Math.abs(each - x) < Math.abs(xs[found] - x) ? n : found), 0);
    const points = this.lines.filter((line) => line.xs.length).map((line) => ({ line, n: nearest(line.xs) }));
    const away = ({ line, n }) => Math.hypot(this.frame.x(line.xs[n]) - this.frame.x(x), (this.frame.y(line.ys[n]) - pixel) || 0);
    const told = points.sort((a, b) => away(a) - away(b)).slice(0, MOST_IN_A_TIP);
    const rows = told.sort((a, b) => b.line.ys[b.n] - a.line.ys[a.n]).map(({ line, n }) => {
      const [step, span] = [line.curve.steps[n], line.curve.spans?.[n] ?? line.curve.spans ?? 1];
      const when = span > 1 ? `, the mean of steps ${whole(step - span + 1)} to ${whole(step)}` : ` at step ${whole(step)}`;
      const smooth = line.smooth ? ` (smoothed ${brief(line.smooth[n])})` : "";
      return make("div", {}, swatch(line.pen), `${line.label}: `, make("b", {}, brief(line.ys[n], 6)), smooth, when);
    });
    const near = this.lines.flatMap((line) => line.marks.filter((mark) => Math.abs(this.frame.x(mark.x) - this.frame.x(x)) < 6)
      .map((mark) => hint(`${markOf(mark.kind)[0]} ${page.run ? "" : `${line.label}, `}step ${whole(mark.step)}: ${mark.text}`)));
    const more = points.length - told.length + Math.max(near.length - 3, 0);
    const [tip, box] = [byId("tip"), this.canvas.getBoundingClientRect()];
    refill(tip, rows, near.slice(0, 3), more > 0 && hint(`And ${more} more, further from the pointer.`));
    Object.assign(tip.style, { left: 0, top: 0 });
    tip.hidden = false;
    const [at, room] = [box.left + this.frame.x(x), document.documentElement.clientWidth - tip.offsetWidth - 4];
    tip.style.left = `${Math.max(at + 14 < room ? at + 14 : Math.min(at - tip.offsetWidth - 14, room), 2)}px`;
    tip.style.top = `${Math.max(Math.min(box.top + (pixel ?? 20) + 12, innerHeight - tip.offsetHeight - 4), 2)}px`;
    this.cursor = x;
    this.draw();
  }

  leave() {
    [byId("tip").hidden, this.cursor, this.dragged] = [true, null, null];
    this.draw();
  }

  zoomTo(range) {
    view.set({ zoom: range?.map((x) => Number(x.toPrecision(9))).sort((a, b) => a - b) ?? [] });
  }

  listen() {
    const { canvas } = this;
    const placeOf = (event) => this.frame.place(event.offsetX);
    canvas.onpointerdown = (event) => {
      if (!this.frame) return;
      canvas.setPointerCapture(event.pointerId);
      this.dragged = [placeOf(event), placeOf(event)];
      this.read(placeOf(event), event.offsetY);
    };
    canvas.onpointermove = (event) => {
      if (this.frame && this.dragged) this.dragged[1] = placeOf(event);
      if (this.frame) this.read(placeOf(event), event.offsetY);
    };
    canvas.onpointerup = () => {
      const [range, frame] = [this.dragged, this.frame];
      this.dragged = null;
      if (range && frame && Math.abs(frame.x(range[1]) - frame.x(range[0])) > 8) this.zoomTo(range);
    };
    canvas.onpointerleave = (event) => event.pointerType === "touch" || this.leave();
    canvas.onpointercancel = canvas.onblur = () => this.leave();
    canvas.ondblclick = () => this.zoomTo(null);
    canvas.onkeydown = (event) => event.ctrlKey || event.metaKey || event.altKey || !this.press(event.key, event.shiftKey);
  }

  // Returns whether the key has a meaning here.
  press(key, isFast) {
    if (key === "Enter") this.toggleFull();
    if (key === "0") this.zoomTo(null);
    if (!this.frame || key === "Enter" || key === "0") return key === "Enter" || key === "0";
    const [low, high] = this.frame.across;
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[key];
    const middle = this.cursor ?? (low + high) / 2;
    if (factor) this.zoomTo([low, high].map((x) => middle + (x - middle) * factor));
    const places = [...new Set(this.lines.flatMap((line) => line.xs))].filter((x) => x >= low && x <= high).sort((a, b) => a - b);
    const [now, jump] = [this.cursor == null ? -1 : places.findLastIndex((x) => x <= this.cursor), isFast ? 20 : 1];
    const next = { ArrowRight: now + jump, ArrowLeft: now < 0 ? Infinity : now - jump, Home: 0, End: Infinity }[key];
    if (next != null && places.length) this.read(places[Math.min(Math.max(next, 0), places.length - 1)]);
    return Boolean(factor) || next != null;
  }
}
