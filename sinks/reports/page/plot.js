// Draws lines on a canvas. A line has `xs`, `ys`, perhaps `smooth`, a `pen`, a `best` and `marks`.

const MARKS = {
  resume: ["▶", "resume"], killed: ["✖", "kill"], failed: ["!", "failure"], stall: ["‖", "stall"],
  rollback: ["◀", "roll-back"], fork: ["Y", "fork"], other: ["◆", "command or change"],
};
const markOf = (kind) => (Object.hasOwn(MARKS, kind) ? MARKS[kind] : MARKS.other);

function ticks(low, high, count, unit = 1) {
  const rough = (high - low) / unit / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * power * [1, 2, 5, 10].find((each) => each * power >= rough);
  const first = Math.ceil(low / gap);
  const length = Math.min(Math.floor(high / gap) - first + 1, 30);
  return Array.from({ length }, (_, n) => Number(((first + n) * gap).toPrecision(12)));
}

function logTicks(low, high, count) {
  if (high - low < 1.5) return ticks(10 ** low, 10 ** high, count).filter((each) => each > 0);
  return [...new Set(ticks(low, high, count).filter(Number.isInteger))].map((power) => 10 ** power);
}

function extent(values, [low, high]) {
  for (const value of values) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return [low, high];
}

function widened([low, high], share) {
  const room = high > low ? (high - low) * share : Math.abs(low) * 0.1 || 1;
  return [low - room, high + room];
}

// An exponential mean, which starts unbiased and passes over NaN.
function smoothed(values, weight) {
  let [sum, share] = [0, 0];
  return values.map((value) => {
    if (!Number.isFinite(value)) return value;
    [sum, share] = [sum * weight + value * (1 - weight), share * weight + (1 - weight)];
    return sum / share;
  });
}

// The points inside the range, and the one on either side of it.
function visible(line, [low, high]) {
  const first = line.xs.findIndex((x) => x >= low);
  const last = line.xs.findLastIndex((x) => x <= high);
  if (first < 0 || last < 0) return [];
  return first <= last ? line.ys.slice(first, last + 1) : line.ys.slice(last, first + 1);
}

function stroke(context, xs, ys, frame) {
  context.beginPath();
  const down = ys.map(frame.y);
  down.forEach((y, n) => {
    if (!Number.isFinite(y)) return;
    const x = frame.x(xs[n]);
    if (Number.isFinite(down[n - 1])) return context.lineTo(x, y);
    context.moveTo(x, y);
    if (!Number.isFinite(down[n + 1])) context.arc(x, y, 1.5, 0, 7);
  });
  context.stroke();
}

// Returns the frame, which turns values into pixels and back, or null if there is nothing to draw.
function plot(canvas, lines, { zoom, log, lit }) {
  const [width, height, scale] = [canvas.clientWidth, canvas.clientHeight, devicePixelRatio];
  [canvas.width, canvas.height] = [width * scale, height * scale];
  const context = canvas.getContext("2d");
  context.scale(scale, scale);
  context.font = "11px system-ui, sans-serif";
  const bent = (y) => (log ? Math.log10(y) : y);
  const nothing = [Infinity, -Infinity];
  const across = zoom ?? widened(lines.reduce((range, line) => extent(line.xs, range), nothing), 0.01);
  const values = lines.reduce((range, line) => extent(visible(line, across).map(bent), range), nothing);
  if (!(values[0] <= values[1])) return null;

  const up = widened(values, 0.06);
  const yTicks = (log ? logTicks : ticks)(...up, height / 35);
  const left = 8 + Math.max(0, ...yTicks.map((each) => context.measureText(brief(each, 8)).width));
  const [right, top, bottom] = [width - 6, 14, height - 18];
  const frame = {
    across, top, bottom,
    x: (x) => left + ((x - across[0]) / (across[1] - across[0])) * (right - left),
    y: (y) => bottom - ((bent(y) - up[0]) / (up[1] - up[0])) * (bottom - top),
    place: (pixel) => across[0] + ((pixel - left) / (right - left)) * (across[1] - across[0]),
  };
  context.fillStyle = getComputedStyle(byId("key")).color;
  context.strokeStyle = getComputedStyle(canvas.parentNode).borderTopColor;
  context.textAlign = "right";
  for (const tick of yTicks) {
    context.fillText(brief(tick, 8), left - 5, frame.y(tick) + 4);
    stroke(context, across, [tick, tick], frame);
  }
  context.textAlign = "center";
  const unit = view.get("x") === "time" ? [3600, 60, 1].find((each) => across[1] - across[0] > 2 * each) ?? 1 : 1;
  for (const tick of ticks(...across, width / 75, unit).filter((each) => view.get("x") || Number.isInteger(each))) {
    const half = context.measureText(axisText(tick)).width / 2;
    context.fillText(axisText(tick), Math.min(frame.x(tick), width - half), height - 4);
  }

  context.beginPath();
  context.rect(left, 0, right - left + 4, bottom + 1);
  context.clip();
  const isLit = (line) => line.run.name === lit;
  const dims = lines.some(isLit);
  // Beyond this the pens repeat in any case, and thick or dashed lines would take seconds to draw.
  const isCrowded = lines.length > COLOURS.length * DASHES.length;
  for (const line of [...lines.filter((each) => !isLit(each)), ...lines.filter(isLit)]) {
    const strength = dims && !isLit(line) ? 0.15 : 1;
    context.strokeStyle = context.fillStyle = line.pen.colour;
    context.lineJoin = "round";
    context.lineWidth = isLit(line) ? 2.5 : isCrowded || line.xs.length > 600 ? 1 : 1.5;
    context.setLineDash(isCrowded ? [] : line.pen.dash);
    context.globalAlpha = strength * (line.smooth ? 0.18 : 1);
    stroke(context, line.xs, line.ys, frame);
    context.globalAlpha = strength;
    if (line.smooth) stroke(context, line.xs, line.smooth, frame);
    line.ys.forEach((y, n) => Number.isFinite(y) || context.fillText("×", frame.x(line.xs[n]), bottom - 2));
    if (line.best) context.fillText("★", frame.x(line.best[0]), frame.y(line.best[1]) + 4);
    for (const mark of line.marks) {
      context.fillText(markOf(mark.kind)[0], frame.x(mark.x), 10);
      context.globalAlpha = strength * 0.25;
      if (lines.length < 4) context.fillRect(frame.x(mark.x) - 0.5, top, 1, bottom - top);
      context.globalAlpha = strength;
    }
  }
  return frame;
}
