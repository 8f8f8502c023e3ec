// One metric's chart: getting its lines, and what the pointer and the keys do there.

const MOST_IN_A_TIP = 12;
const [LEAST_DRAG_ACROSS, LEAST_DRAG_UP] = [8, 24];
const [OWN_PEN, TRAINING_PEN, TRAINING] = [pen(0), pen(9), "the same metric in training"];

class Chart {
  constructor(metric, isFull = false) {
    Object.assign(this, { metric, isFull, fetched: new Map(), lines: [] });
    this.canvas = Object.assign(document.createElement("canvas"), { tabIndex: 0, role: "img", ariaLabel: `${metric}. The arrow keys read its values.` });
    this.element = Object.assign(document.createElement("figure"), { className: "chart" });
    this.element.dataset.metric = metric;
    this.describe([]);
    this.listen();
  }

  get isLog() {
    return view.all("log").includes(this.metric);
  }

  describe(notes) {
    const { metric } = this;
    patch(this.element,
      make("figcaption", {}, make("b", {}, metric),
        button("log", () => view.toggle("log", metric), { "aria-label": `Log scale for ${metric}`, "aria-pressed": this.isLog }),
        button(this.isFull ? "close" : "full size", () => view.toggleFull(metric))),
      this.canvas, hint(notes.join(" ")), staleNote(this.error));
  }

  // A run's own page lays the training curve under the validation's of the same name.
  wanted() {
    const training = this.metric.replace(/^[^/]+\//, "train/");
    const pairs = page.run && page.run.validated.includes(this.metric) && training !== this.metric;
    const metrics = pairs ? [training, this.metric] : [this.metric];
    const { zoom } = view;
    return page.shown.flatMap((run) => metrics.filter((metric) => run.metrics.includes(metric) && axisOf(run)).map((metric) => {
      const range = source.isLive && zoom?.map((x) => Math.round(axisOf(run).step(x)));
      return { run, metric, range: range || null, key: `${run.name}\n${metric}`, stamp: `${run.version} ${range} ${view.smoothing}` };
    }));
  }

  // Only one request at a time. What has changed meanwhile is asked for afterwards.
  async update() {
    if (this.isBusy) return void (this.isStale = true);
    [this.isBusy, this.isStale] = [true, false];
    const [wanted, { zoom }] = [this.wanted(), view];
    const points = Math.min(Math.max(Math.round(20_000 / wanted.length), 200), 4000);
    const missing = wanted.filter(({ key, stamp }) => this.fetched.get(key)?.stamp !== `${stamp} ${points}`);
    try {
      for (const metric of new Set(missing.map((each) => each.metric))) {
        const some = missing.filter((each) => each.metric === metric);
        const curves = await source.curves(metric, some, points, view.smoothing);
        some.forEach(({ key, stamp }, n) => this.fetched.set(key, { stamp: `${stamp} ${points}`, curve: curves[n] }));
      }
      this.error = null;
    } catch (error) {
      this.error = error; // The chart keeps what it has.
    }
    const lines = wanted.filter(({ key, run }) => this.fetched.get(key)?.curve && axisOf(run)).map((each) => this.lineOf(each));
    this.isBusy = false;
    this.show(lines.filter((line) => !line.isHidden), zoom);
    if (this.isStale) this.update();
  }

  lineOf({ run, metric, key }) {
    const { curve } = this.fetched.get(key);
    const { place } = axisOf(run);
    const [ys, weight, best] = [curve.values.map(asNumber), view.smoothing, run.bests[metric]];
    const isTraining = metric !== this.metric;
    // The server smooths over all rows. A saved page has only the means of a thinned curve's stretches.
    const smooth = weight > 0 && (curve.smooth?.map(asNumber) ?? smoothed(curve.means?.map(asNumber) ?? ys, weight ** (curve.count / ys.length)));
    return {
      run, curve, ys, smooth,
      label: page.run ? metric : shortened(run.name),
      isHidden: view.all("hide").includes(page.run ? isTraining && TRAINING : run.name),
      isAdded: run.added.includes(metric),
      pen: !page.run ? pen(run.number) : isTraining ? TRAINING_PEN : OWN_PEN,
      xs: curve.steps.map(place),
      best: best && [place(best.step), asNumber(best.value)],
      marks: metric === this.metric ? run.marks.map((mark) => ({ ...mark, x: place(mark.step) })) : [],
    };
  }

  // The lines come with the zoom that they were fetched for.
  show(lines, zoom) {
    Object.assign(this, { lines, zoom });
    this.draw();
    this.describe(this.notes());
    this.element.dataset.lines = lines.length;
  }

  draw() {
    const { zoom, yZoom } = this.drag?.panned ?? { zoom: this.zoom, yZoom: view.range(`y ${this.metric}`) };
    const keepsOutliers = Boolean(view.get("outliers")) || /^lr(\/|$)/.test(this.metric);
    const frame = (this.frame = plot(this.canvas, this.lines, { zoom, yZoom, keepsOutliers, log: this.isLog, lit: page.lit }));
    if (!frame) return;
    const context = this.canvas.getContext("2d");
    [context.globalAlpha, context.fillStyle] = [0.3, "#888"];
    const { across, up } = this.drag?.box ?? {};
    const [[left, right], [top, bottom]] = [across ?? frame.across.map(frame.x), up ?? [frame.top, frame.bottom]];
    if (across || up) context.fillRect(left, top, right - left, bottom - top);
    else if (this.cursor != null) context.fillRect(frame.x(this.cursor), top, 1.5, bottom - top);
  }

  notes() {
    const values = this.lines.flatMap((line) => line.ys);
    const rows = this.lines.reduce((sum, line) => sum + line.curve.count, 0);
    const found = [];
    if (values.length && !values.some(Number.isFinite)) found.push("Every value is NaN or infinite.");
    else if (!this.frame) found.push(this.lines.length ? "No value lies in this range." : "No line is shown.");
    else if (!values.every(Number.isFinite)) found.push("× is a NaN or an infinity.");
    if (this.frame?.outliers) found.push(`The scale leaves out ${whole(this.frame.outliers)} outlier${this.frame.outliers > 1 ? "s" : ""}.`);
    if (this.isLog && values.some((value) => value <= 0)) found.push("The log scale leaves out 0 and below.");
    if (this.lines.some((line) => line.isAdded)) found.push("Scores were added to this curve afterwards.");
    if (rows > values.length) {
      const rest = source.isLive ? "Zoom in for the rest." : "log.jsonl and `trainbus serve` have the rest.";
      const count = page.run?.skipped ? "" : ` of ${whole(rows)}`;
      found.push(`Thinned to the highs and lows: ${whole(values.length)}${count} rows. ${rest}`);
    }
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
      const isRough = line.curve.means || line.run.skipped;
      const smooth = line.smooth ? ` (smoothed ${isRough ? "about " : ""}${brief(line.smooth[n], isRough ? 3 : 6)})` : "";
      return make("div", {}, swatch(line.pen), `${line.label}: `, make("b", {}, brief(line.ys[n])), smooth, when);
    });
    const near = this.lines.flatMap((line) => line.marks.filter((mark) => Math.abs(this.frame.x(mark.x) - this.frame.x(x)) < 6)
      .map((mark) => hint(`${markOf(mark.kind)[0]} ${page.run ? "" : `${line.label}, `}step ${whole(mark.step)}: ${mark.text}`)));
    const more = points.length - told.length + Math.max(near.length - 3, 0);
    const [tip, box] = [byId("tip"), this.canvas.getBoundingClientRect()];
    patch(tip, rows, near.slice(0, 3), more > 0 && hint(`And ${more} more, further from the pointer.`));
    Object.assign(tip.style, { left: 0, top: 0 });
    tip.hidden = false;
    const [at, room] = [box.left + this.frame.x(x), document.documentElement.clientWidth - tip.offsetWidth - 4];
    tip.style.left = `${Math.max(at + 14 < room ? at + 14 : Math.min(at - tip.offsetWidth - 14, room), 2)}px`;
    tip.style.top = `${Math.max(Math.min(box.top + (pixel ?? 20) + 12, innerHeight - tip.offsetHeight - 4), 2)}px`;
    this.cursor = x;
    this.draw();
  }

  leave() {
    [byId("tip").hidden, this.cursor, this.drag] = [true, null, null];
    this.draw();
  }

  // Either range may be missing, and that axis then stays as it is.
  zoomTo({ zoom, yZoom }) {
    const up = yZoom ? { [`y ${this.metric}`]: yZoom.map((y) => Number(y.toPrecision(12))).sort((a, b) => a - b) } : {};
    if (zoom) view.zoomTo(zoom, this.lines.map((line) => line.run), up);
    else view.set(up);
  }

  // A drag marks a range of either axis or of both. With Shift, it moves the chart.
  dragTo(x, y) {
    const { drag, drag: { frame } } = this;
    if (drag.pans) {
      const zoom = frame.across.map((each) => frame.place(frame.x(each) + drag.x - x));
      const yZoom = view.range(`y ${this.metric}`) && [frame.bottom, frame.top].map((each) => frame.value(each + drag.y - y));
      drag.panned = { zoom, yZoom };
      return this.draw();
    }
    drag.box = {
      across: Math.abs(x - drag.x) > LEAST_DRAG_ACROSS ? [drag.x, x] : null,
      up: Math.abs(y - drag.y) > LEAST_DRAG_UP && !drag.isTouch ? [drag.y, y] : null,
    };
  }

  listen() {
    const { canvas } = this;
    canvas.onpointerdown = (event) => {
      if (!this.frame || event.button) return;
      canvas.setPointerCapture(event.pointerId);
      this.drag = { x: event.offsetX, y: event.offsetY, frame: this.frame, pans: event.shiftKey, isTouch: event.pointerType === "touch" };
      this.read(this.frame.place(event.offsetX), event.offsetY);
    };
    canvas.onpointermove = ({ offsetX, offsetY }) => {
      if (this.drag) this.dragTo(offsetX, offsetY);
      if (this.frame && !this.drag?.pans) this.read(this.frame.place(offsetX), offsetY);
    };
    canvas.onpointerup = () => {
      const { panned, box, frame } = this.drag ?? {};
      this.drag = null;
      if (panned || box?.across || box?.up) this.zoomTo(panned ?? { zoom: box.across?.map(frame.place), yZoom: box.up?.map(frame.value) });
    };
    canvas.onmousedown = ({ shiftKey }) => !shiftKey; // It would select the page's text.
    canvas.onpointerleave = (event) => event.pointerType === "touch" || this.leave();
    canvas.onpointercancel = canvas.onblur = () => this.leave();
    canvas.ondblclick = () => view.zoomOut();
    canvas.onkeydown = (event) => {
      const action = !(event.ctrlKey || event.metaKey || event.altKey) && this.keys(event.shiftKey)[event.key];
      if (action) action();
      return !action;
    };
  }

  // What each key does.
  keys(isShifted) {
    const { frame } = this;
    const always = { Enter: () => view.toggleFull(this.metric), 0: () => view.zoomOut() };
    if (!frame) return always;
    const [low, high] = frame.across;
    const [middle, height] = [this.cursor ?? (low + high) / 2, frame.bottom - frame.top];
    const zoom = (factor) => () => this.zoomTo({ zoom: [low, high].map((x) => middle + (x - middle) * factor) });
    const yZoom = (share) => () => this.zoomTo({ yZoom: [frame.bottom - share * height, frame.top + share * height].map(frame.value) });
    const move = (count) => () => {
      const places = [...new Set(this.lines.flatMap((line) => line.xs))].filter((x) => x >= low && x <= high).sort((a, b) => a - b);
      const now = this.cursor != null ? places.findLastIndex((x) => x <= this.cursor) : count === -1 ? places.length : -1;
      if (places.length) this.read(places[clamp(now + count, 0, places.length - 1)]);
    };
    const arrows = isShifted
      ? { ArrowLeft: () => view.pan(-0.25), ArrowRight: () => view.pan(0.25), ArrowUp: yZoom(0.25), ArrowDown: yZoom(-0.5) }
      : { ArrowLeft: move(-1), ArrowRight: move(1) };
    return { ...always, ...arrows, "+": zoom(0.5), "=": zoom(0.5), "-": zoom(2), PageUp: move(-20), PageDown: move(20), Home: move(-Infinity), End: move(Infinity) };
  }
}
