// The filter of the list of runs. It takes words, and conditions like `best val/acc > 0.9`.

const natural = new Intl.Collator("en", { numeric: true }).compare;
const OPERATOR = /^\s*(<=|>=|!=|==?|<|>)\s*/;
const HOLDS = {
  "=": (order) => order === 0, "==": (order) => order === 0, "!=": (order) => order !== 0,
  "<": (order) => order < 0, "<=": (order) => order <= 0, ">": (order) => order > 0, ">=": (order) => order >= 0,
};
const shownIn = (column, run) => brief(column.value(run), column.digits).toLowerCase();

// A value equals both its exact number and the rounded one that the table shows.
function orderOf(column, run, typed) {
  const [value, shown, number] = [column.value(run), shownIn(column, run), Number(typed.replaceAll(",", ""))];
  if (shown === typed) return 0;
  if (typeof value === "number") return Number(shown) === number ? 0 : value - number;
  return value == null ? NaN : natural(shown, typed);
}

// A column goes by its title, and failing that by the end of it, like `val/acc` or `lr`.
function namesOf(columns) {
  const titled = columns.map((column) => [column.title.toLowerCase(), column]);
  const endsOf = (title) => [title.replace(/^(best|last|score) /, ""), title.split(/[./]/).at(-1)];
  return [...titled, ...titled.flatMap(([title, column]) => endsOf(title).map((end) => [end, column]))];
}

// Gives the runs that pass, and a hint if a condition names no column.
function filtered(runs, columns) {
  let [rest, passing, problem] = [view.get("filter").toLowerCase().replaceAll("★", "").trim(), runs, ""];
  const names = rest ? namesOf(columns) : [];
  while (rest) {
    const [name, column] = names.find(([each]) => rest.startsWith(each) && OPERATOR.test(rest.slice(each.length))) ?? [];
    let word = rest.match(/^\S*/)[0];
    if (column) {
      const [written, operator] = rest.slice(name.length).match(OPERATOR);
      rest = rest.slice(name.length + written.length);
      const withSpaces = runs.map((run) => shownIn(column, run)).filter((shown) => `${rest} `.startsWith(`${shown} `));
      [word] = [...withSpaces, rest.match(/^\S*/)[0]].sort((a, b) => b.length - a.length);
      if (word) passing = passing.filter((run) => HOLDS[operator](orderOf(column, run, word)));
    } else {
      const mentions = (run) => [run.name, run.words, ...tagsOf(run)].join(" ").toLowerCase().includes(word);
      passing = passing.filter((run) => mentions(run) || columns.some((each) => shownIn(each, run) === word));
      const unknown = rest.match(/^([^\s<>=!]+)\s*[<>=!]/);
      if (unknown && !passing.length) problem ||= `No column is called "${unknown[1]}". `;
    }
    rest = rest.slice(word.length).trimStart();
  }
  return { passing, problem: problem || (passing.length ? "" : "Try a name, a status, or a column's title with =, < or >.") };
}
