// Sizes, times and counts as text. What is not known is "?", never 0.

const SIZE_UNITS = {B: 1, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30, TiB: 2 ** 40};
const TIME_UNITS = {us: 1, ms: 1e3, s: 1e6};
const units = {size: 'auto', time: 'ms'};
const COUNT_FORMAT = new Intl.NumberFormat('en-US');

// A tie goes to the even digit, as it does in the terminal.
const DECIMAL_FORMATS = [0, 1, 2].map(
  digits =>
    new Intl.NumberFormat('en-US', {
      minimumFractionDigits: digits,
      maximumFractionDigits: digits,
      roundingMode: 'halfEven',
      useGrouping: false,
    }),
);

function countText(count) {
  return count == null ? '?' : COUNT_FORMAT.format(count);
}

function plural(count, noun) {
  return `${countText(count)} ${noun}${count === 1 ? '' : 's'}`;
}

function sizeText(size, unit = units.size) {
  if (size == null) return '?';
  const isFixed = unit !== 'auto';
  if (!isFixed) unit = Object.keys(SIZE_UNITS).findLast(name => Math.abs(size) >= SIZE_UNITS[name]) ?? 'B';
  if (unit === 'B') return `${isFixed ? countText(size) : size} B`;
  const amount = size / SIZE_UNITS[unit],
    magnitude = Math.abs(amount);
  if (size !== 0 && magnitude < 0.005) return `${amount.toPrecision(1)} ${unit}`;
  const digits = isFixed || magnitude < 9.995 ? 2 : magnitude < 99.95 ? 1 : 0;
  return `${DECIMAL_FORMATS[digits].format(amount)} ${unit}`;
}

function changeText(size) {
  return (size > 0 ? '+' : '') + sizeText(size);
}

function timeNumber(microseconds) {
  return (microseconds / TIME_UNITS[units.time]).toFixed({us: 1, ms: 3, s: 6}[units.time]);
}

function timeText(microseconds) {
  return microseconds == null ? '?' : `${timeNumber(microseconds)} ${units.time}`;
}

function difference(now, before) {
  return now == null || before == null ? null : now - before;
}
