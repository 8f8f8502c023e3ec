// Reading and writing numbers, in the same way all over the page.

// Strict JSON has no NaN or infinity, so those come as text. So do whole numbers beyond 2 ** 53.
const asNumber = (value) => ({ inf: Infinity, "-inf": -Infinity })[value] ?? Number(value ?? NaN);
const whole = (count) => (typeof count === "string" ? BigInt(count) : count).toLocaleString("en");
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// Six digits, but never fewer than stand before the point.
function brief(value, digits = 6) {
  if (value === undefined) return "–";
  if (Array.isArray(value)) return `[${value.map((each) => brief(each, digits)).join(", ")}]`;
  if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value);
  const size = Math.abs(value);
  if (size <= 2 ** 53 && (Number.isInteger(value) || size >= 10 ** digits)) return String(Math.round(value));
  const rounded = Number(value.toPrecision(digits));
  return size < 1e-4 || size > 2 ** 53 ? rounded.toExponential() : String(rounded);
}

function duration(seconds) {
  if (seconds < 120) return `${brief(seconds, 3)} s`;
  return seconds < 7200 ? `${brief(seconds / 60, 3)} min` : `${brief(seconds / 3600, 3)} h`;
}
