// What a chart's axes span, and where their ticks are.

const NOTHING = [Infinity, -Infinity];
const [OUTLIER_FACTOR, EXPLODED_FACTOR] = [5, 100];

function ticks(low, high, count, unit = 1) {
  const rough = (high - low) / unit / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * power * [1, 2, 5, 10].find((each) => each * power * 1.3 >= rough);
  const first = Math.ceil(low / gap);
  const length = Math.min(Math.floor(high / gap) - first + 1, 40);
  return Array.from({ length }, (_, n) => Number(((first + n) * gap).toPrecision(15)));
}

function logTicks(low, high, count) {
  if (high - low < 1) return ticks(10 ** low, 10 ** high, count).filter((each) => each > 0);
  const powers = ticks(low - 1, high, Math.min(count, high - low + 1)).filter(Number.isInteger);
  const all = powers.flatMap((power) => (high - low < 3.5 ? [1, 2, 5] : [1]).map((each) => each * 10 ** power));
  return all.filter((each) => each >= 10 ** low && each <= 10 ** high);
}

function extent(values, [low, high] = NOTHING) {
  for (const value of values) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return [low, high];
}

function widened([low, high], share) {
  const room = high > low ? (high - low) * share : Math.abs(low) * 0.1 || 1;
  return [low - room, high + room];
}

// A line's values inside a range of the x-axis. If it only passes through, those on either side.
function visible(line, [low, high]) {
  const first = line.xs.findIndex((x) => x >= low);
  const last = line.xs.findLastIndex((x) => x <= high);
  if (first < 0 || last < 0) return [];
  return first <= last ? line.ys.slice(first, last + 1) : line.ys.slice(last, first + 1);
}

// Leaves out the values that are several times the usual size of most lines: a spike, or a run that
// explodes. A run that is merely worse than the others keeps at least its nearest value in the scale.
function withoutOutliers(lines) {
  const sizes = lines.filter((values) => values.length).map((values) => Float64Array.from(values, Math.abs).sort());
  const usual = sizes.map((each) => each.at(each.length < 8 ? -1 : -1 - Math.ceil(each.length / 20))).sort((a, b) => a - b);
  const size = usual[(usual.length - 1) >> 1] || Infinity;
  const nearest = sizes.map((each) => each[0]).filter((each) => each <= EXPLODED_FACTOR * size);
  const limit = Math.max(OUTLIER_FACTOR * size, ...nearest.map((each) => 1.5 * each));
  return lines.flat().filter((value) => Math.abs(value) <= limit);
}
