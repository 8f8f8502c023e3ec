// Images, text, matrices and samples, each with a slider for the step.

const ROWS_AT_ONCE = 25;
const LARGEST_WRITTEN_MATRIX = 20;

function matrixElement({ columns, rows }) {
  const [low, high] = rows.reduce((range, row) => extent(row.map(asNumber), range), [Infinity, -Infinity]);
  const shade = (value) => (Number.isFinite(value) ? `rgb(47 126 216 / ${(0.9 * (value - low)) / (high - low || 1)})` : "#d6336c");
  const scale = hint(`${rows.length} rows by ${columns.length} columns, from ${brief(low)} (clear) to ${brief(high)} (blue).`);
  if (Math.max(rows.length, columns.length) <= LARGEST_WRITTEN_MATRIX) {
    const written = table(["", ...columns], rows.map((row, n) => [make("b", {}, `${n}`), ...row.map((cell) => brief(cell, 3))]), "matrix");
    rows.forEach((row, y) => row.forEach((cell, x) => {
      written.firstChild.rows[y + 1].cells[x + 1].style.background = shade(asNumber(cell));
    }));
    return [written, scale];
  }
  const [canvas, reading] = [make("canvas", { width: columns.length, height: rows.length, role: "img", "aria-label": "A heat map" }), hint()];
  const context = canvas.getContext("2d");
  rows.forEach((row, y) => row.forEach((cell, x) => {
    context.fillStyle = shade(asNumber(cell));
    context.fillRect(x, y, 1, 1);
  }));
  canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) => {
    const [x, y] = [(offsetX / canvas.clientWidth) * columns.length, (offsetY / canvas.clientHeight) * rows.length].map(Math.floor);
    reading.textContent = `Row ${y}, column ${x}: ${brief(rows[y]?.[x])}`;
  };
  return [canvas, scale, reading];
}

class Media {
  constructor(run, id) {
    Object.assign(this, { run, id, first: 0 });
    const slide = () => view.set({ [`at ${id}`]: this.moments[this.slider.value].step });
    this.slider = make("input", { type: "range", min: 0, oninput: slide, "aria-label": `The step of ${id}` });
    this.fullButton = button("full size", () => view.set({ full: view.get("full") === id ? "" : id }));
    [this.title, this.when, this.body] = [make("b"), make("output"), make("div")];
    const bar = make("div", { className: "bar" }, this.slider, this.when);
    this.element = make("figure", { className: "media", "data-media": id }, make("figcaption", {}, this.title, this.fullButton), bar, this.body);
  }

  // It starts at the best validation, or else at the last step.
  async show({ name, moments }, run) {
    Object.assign(this, { moments, run });
    const best = Object.values(run.bests)[0]?.step;
    const wanted = Number(view.get(`at ${this.id}`) || (best ?? Infinity));
    const place = Math.max(moments.findLastIndex(({ step }) => step <= wanted), 0);
    const { step, file, stamp } = moments[place];
    Object.assign(this.slider, { max: moments.length - 1, value: place, hidden: moments.length < 2 });
    this.title.textContent = name;
    this.when.textContent = `step ${whole(step)}${step === best ? ", the best validation" : ""}`;
    this.slider.setAttribute("aria-valuetext", this.when.textContent);
    this.element.classList.toggle("full", view.get("full") === this.id);
    this.fullButton.textContent = view.get("full") === this.id ? "close" : "full size";
    if (this.loaded === `${file} ${stamp}`) return;
    const loading = (this.loaded = `${file} ${stamp}`);
    const item = await source.item(run, file, stamp).catch((error) => ({ problem: error.message }));
    if (this.loaded === loading) this.fill(item, file);
  }

  fill(item, file) {
    const rest = `It is in the run's ${file}, and \`trainbus serve\` shows it.`;
    if (!item) return refill(this.body, hint(`This step is left out, to keep the page small. ${rest}`));
    if (item.problem) return refill(this.body, hint(`${file} cannot be read: ${item.problem}`));
    const cut = item.cut && hint(`${item.cut} The rest is left out, to keep the page small. ${rest}`);
    if (item.image) {
      const onload = ({ target }) => target.classList.toggle("small", target.naturalWidth < 256);
      return refill(this.body, make("img", { src: item.image, alt: this.title.textContent, onload, onclick: () => this.fullButton.click() }));
    }
    if (item.text != null) return refill(this.body, make("pre", { tabIndex: 0 }, item.text), cut);
    refill(this.body, item.matrix ? matrixElement(item) : this.records(item, file), cut);
  }

  // The same rows stay in view as the step changes, so a sample can be followed through the run.
  records(item, file) {
    const count = item.rows.length;
    const first = this.first < count ? this.first : 0;
    const turn = (text, to) => button(text, () => ((this.first = to), this.fill(item, file)), { disabled: to < 0 || to >= count, "data-focus": text });
    const rows = item.rows.slice(first, first + ROWS_AT_ONCE).map((row) => row.map((cell) => (cell == null ? "" : brief(cell))));
    const place = `Rows ${first + 1} to ${first + rows.length} of ${whole(count)}`;
    const pager = make("div", { className: "bar" }, turn("Previous", first - ROWS_AT_ONCE), turn("Next", first + ROWS_AT_ONCE), hint(place));
    return [table(item.columns, rows, "records"), count > ROWS_AT_ONCE && pager];
  }
}
