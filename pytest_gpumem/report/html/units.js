// Sizes, times and counts as text. What is not known is "?", never 0.

const SIZE_UNITS = {B: 1, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30, TiB: 2 ** 40};
const TIME_UNITS = {us: 1, ms: 1e3, s: 1e6};
const units = {size: 'auto', time: 'ms'};
const COUNT_FORMAT = new Intl.NumberFormat('en-US');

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
  if (unit === 'B') return `${countText(Math.round(size))} B`;
  const amount = size / SIZE_UNITS[unit],
    magnitude = Math.abs(amount);
  if (size !== 0 && magnitude < 0.005) return `${amount.toPrecision(1)} ${unit}`;
  return `${amount.toFixed(isFixed || magnitude < 9.995 ? 2 : magnitude < 99.95 ? 1 : 0)} ${unit}`;
}

function changeText(size) {
  return (size > 0 ? '+' : '') + sizeText(size);
}

function timeText(microseconds) {
  if (microseconds == null) return '?';
  const decimals = {us: 1, ms: 3, s: 6}[units.time];
  return `${(microseconds / TIME_UNITS[units.time]).toFixed(decimals)} ${units.time}`;
}

function difference(now, before) {
  return now == null || before == null ? null : now - before;
}
