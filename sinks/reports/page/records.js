// A table of records: searching it, turning its pages, and following a pinned sample across the steps.

const ROWS_AT_ONCE = 25;
const STEPS_AT_ONCE = 100;

const nameOfRow = (item, n) => item.names?.[n] ?? String(n + 1);
const cellText = (cell) => (cell == null ? "" : brief(cell));

function matchingRows(item) {
  const words = view.get("sample").toLowerCase().split(/\s+/).filter(Boolean);
  if (words.length) item.texts ??= item.rows.map((row) => row.map(cellText).join(" ").toLowerCase());
  return [...item.rows.keys()].filter((n) => words.every((word) => item.texts[n].includes(word)));
}

// The same rows stay in view as the step changes.
function recordsOf(item, id) {
  const found = matchingRows(item);
  const wanted = Math.floor(view.get(`from ${id}`));
  const first = wanted > 0 && wanted < found.length ? wanted : 0;
  const rows = found.slice(first, first + ROWS_AT_ONCE).map((n) => {
    const name = nameOfRow(item, n);
    const pin = button("pin", () => view.toggle(`pin ${id}`, name), { "aria-pressed": view.all(`pin ${id}`).includes(name), "aria-label": `Pin row ${n + 1}` });
    return make("tr", { key: name }, make("td", { className: "row" }, pin, ` ${n + 1}`), cells("td", item.rows[n].map(cellText)));
  });
  const turn = (text, to, disabled) => button(text, () => view.set({ [`from ${id}`]: to > 0 ? to : "" }), { disabled });
  const among = found.length < item.rows.length ? ` that match, among ${whole(item.rows.length)}` : "";
  const pager = make("div", { className: "bar" },
    found.length > ROWS_AT_ONCE && [turn("Previous", first - ROWS_AT_ONCE, !first), turn("Next", first + ROWS_AT_ONCE, first + ROWS_AT_ONCE >= found.length)],
    hint(rows.length ? `Rows ${whole(first + 1)} to ${whole(first + rows.length)} of ${whole(found.length)}${among}` : `No rows${among}`));
  return [scrolling("records", make("tr", {}, cells("th", ["row", ...item.columns])), rows), pager];
}

// One sample at each step. Of very many steps, those around the slider.
function pinnedSample(run, { id, moments }, name, place) {
  const first = clamp(place - STEPS_AT_ONCE / 2, 0, Math.max(moments.length - STEPS_AT_ONCE, 0));
  const steps = moments.slice(first, first + STEPS_AT_ONCE).map((moment) => {
    const { value: item, error } = loaded(`${moment.file} ${name}`, moment.stamp, () => source.item(run, moment, name));
    const row = item?.rows?.find((_, n) => nameOfRow(item, n) === name);
    const isLeftOut = item === null || item?.cut;
    const lack = error ? "The server did not send it." : item === undefined ? "…" : isLeftOut ? "Left out, to keep the page small." : "Not at this step.";
    return { moment, lack, record: row && new Map(item.columns.map((column, n) => [column, row[n]])) };
  });
  const columns = [...new Set(steps.flatMap(({ record }) => [...record?.keys() ?? []]))];
  const rows = steps.map(({ moment, lack, record }) => make("tr", { key: moment.step, className: moment === moments[place] ? "now" : "" },
    make("td", { className: "row" }, whole(moment.step)),
    record ? cells("td", columns.map((column) => cellText(record.get(column)))) : make("td", { colSpan: columns.length || 1, className: "hint" }, lack)));
  const which = steps.length < moments.length ? `the ${steps.length} steps around the slider` : "the steps";
  return make("div", { key: name, className: "pinned" },
    make("div", { className: "bar" }, make("b", {}, `Sample ${name} across ${which}`), button("unpin", () => view.toggle(`pin ${id}`, name))),
    scrolling("records", make("tr", {}, cells("th", ["step", ...columns])), rows));
}
