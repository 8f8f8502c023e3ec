// A run's images, text, matrices and records, side by side under one slider for the step.

const LARGEST_WRITTEN_MATRIX = 20;

function matrixOf(item) {
  const { columns, rows } = item;
  const [low, high] = (item.range ??= rows.reduce((range, row) => extent(row.map(asNumber), range), NOTHING));
  const shade = (cell) => (Number.isFinite(cell) ? `rgb(47 126 216 / ${(0.9 * (cell - low)) / (high - low || 1)})` : "#d6336c");
  const scale = hint(`${rows.length} rows by ${columns.length} columns, from ${brief(low)} (clear) to ${brief(high)} (blue).`);
  if (Math.max(rows.length, columns.length) <= LARGEST_WRITTEN_MATRIX) {
    const written = (cell) => make("td", { style: `background: ${shade(asNumber(cell))}`, title: brief(cell) }, brief(cell, 3));
    const lines = rows.map((row, n) => make("tr", {}, make("td", {}, make("b", {}, n)), row.map(written)));
    return [scrolling("matrix", make("tr", {}, cells("th", ["", ...columns])), lines), scale];
  }
  const onpatch = (canvas) => {
    if (canvas.item === item) return;
    const context = Object.assign(canvas, { item, width: columns.length, height: rows.length }).getContext("2d");
    rows.forEach((row, y) => row.forEach((cell, x) => {
      context.fillStyle = shade(asNumber(cell));
      context.fillRect(x, y, 1, 1);
    }));
  };
  const read = ({ target, offsetX, offsetY }) => {
    const [x, y] = [(offsetX / target.clientWidth) * columns.length, (offsetY / target.clientHeight) * rows.length].map(Math.floor);
    item.reading = `Row ${y}, column ${x}: ${brief(rows[y]?.[x])}`;
    renderSoon();
  };
  return [make("canvas", { role: "img", "aria-label": "A heat map", onpatch, onpointermove: read, onpointerdown: read }), scale, hint(item.reading)];
}

function contentOf(item, { id, name }, { file }) {
  const rest = `It is in the run's ${file}, and \`trainbus serve\` shows it.`;
  if (!item) return hint(`This step is left out, to keep the page small. ${rest}`);
  if (item.problem) return hint(`${file} cannot be read: ${item.problem}`);
  if (item.image) {
    const onload = ({ target }) => target.classList.toggle("small", target.naturalWidth < 256);
    return make("img", { src: item.image, alt: name, onload, onclick: () => view.toggleFull(id) });
  }
  const content = item.text != null ? make("pre", { tabIndex: 0 }, item.text) : item.matrix ? matrixOf(item) : recordsOf(item, id);
  return [content, item.cut && hint(`${item.cut} The rest is left out, to keep the page small. ${rest}`)];
}

// The slider starts at the best validation. On a live run it starts at the end, and follows the run.
const chosenStep = () => (view.get("at") === "end" ? Infinity : Number(view.get("at") || page.firstStep));
const placeIn = (steps) => Math.max(steps.findLastIndex((step) => step <= chosenStep()), 0);

// A series shows its latest step up to the slider's.
function figureOf(run, series, isFull) {
  const { id, name, moments } = series;
  const place = placeIn(moments.map(({ step }) => step));
  const moment = moments[place];
  const { value, error } = loaded(`media ${id}`, `${moment.file} ${moment.stamp}`, async () => ({ moment, item: await source.item(run, moment) }));
  const isTable = moment.file.endsWith(".json") && !value?.item?.matrix;
  return make("figure", { key: id, className: `media${isTable ? " table" : ""}`, "data-media": id },
    make("figcaption", {}, make("b", {}, name), value && make("output", { className: "hint" }, `step ${whole(value.moment.step)}`),
      button(isFull ? "close" : "full size", () => view.toggleFull(id))),
    staleNote(error),
    value && contentOf(value.item, series, value.moment),
    view.all(`pin ${id}`).map((sample) => pinnedSample(run, series, sample, place)));
}

function sliderOf(run, media) {
  const steps = [...new Set(media.flatMap(({ moments }) => moments.map(({ step }) => step)))].sort((a, b) => a - b);
  const place = placeIn(steps);
  const isBest = steps[place] === Object.values(run.bests)[0]?.step;
  const words = `step ${whole(steps[place])}${isBest ? ", the best validation" : ""}`;
  const slide = ({ target }) => view.set({ at: target.value === target.max ? "end" : steps[target.value] });
  const search = ({ target }) => view.set({ sample: target.value, ...Object.fromEntries(media.map(({ id }) => [`from ${id}`, ""])) });
  return make("div", { className: "bar steps" },
    make("input", { type: "range", max: steps.length - 1, value: String(place), disabled: steps.length < 2, oninput: slide, "aria-label": "The step", "aria-valuetext": words }),
    make("output", {}, words),
    media.some(({ moments }) => moments[0].file.endsWith(".json"))
      && make("input", { type: "search", value: view.get("sample"), oninput: search, placeholder: "Search the records", "aria-label": "Search the records" }));
}

const mediaOf = (run, media) => media.length > 0 && [
  sliderOf(run, media), make("div", { className: "gallery" }, media.map((series) => figureOf(run, series, false))),
];
