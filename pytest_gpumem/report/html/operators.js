// The operator tables, for a window of time. A window is a run of the picture's slices, added up.

const operatorOrders = {totals: {}, reserved: {}, events: {}, sizes: {}};

// The slices that a range of times, or of positions, touches.
function windowOf(operators, [from, to], byTime) {
  const slices = operators.slices.filter(slice =>
    byTime ? slice.end_time >= from && slice.start_time <= to : slice.end + 1 > from && slice.begin + 1 <= to,
  );
  const first = slices[0] ?? {begin: 0, start_time: from},
    last = slices.at(-1) ?? {end: 0, end_time: to};
  return {slices, begin: first.begin, end: last.end, start_time: first.start_time, end_time: last.end_time};
}

function operatorTotals(operators, slices) {
  const totals = new Map();
  for (const [operator, ...figures] of slices.flatMap(slice => slice.rows)) {
    const row = totals.get(operator) ?? {operator: operators.names[operator]};
    totals.set(operator, row);
    figures.forEach((figure, index) => {
      const column = operators.columns[index + 1],
        before = row[column] ?? 0;
      row[column] =
        figure === null ? null : column === 'level_at_end' ? Math.max(before, figure) : before + figure;
    });
  }
  return [...totals.values()].sort((a, b) => b.allocated - a.allocated);
}

function allocatedTable(rows) {
  // What happens outside any operator has no calls to count or to outlive.
  const ofCalls = column => row => (row.calls === null ? undefined : row[column]);
  return sortableTable(
    [
      textColumn('Operator', row => row.operator),
      countColumn('Calls', ofCalls('calls'), {help: 'Calls in which memory changed'}),
      countColumn('Allocations', row => row.allocations),
      sizeColumn('Allocated', row => row.allocated, {help: 'With the operators that it called'}),
      sizeColumn('Own', row => row.own_allocated, {help: 'Allocated, without the operators that it called'}),
      countColumn('Frees', row => row.frees),
      sizeColumn('Freed', row => row.freed),
      changeColumn('Net', row => row.net),
      sizeColumn('Temporary', ofCalls('temporary'), {help: 'Freed before the call returned'}),
      sizeColumn('Output', ofCalls('output'), {help: 'Outlived the call'}),
      sizeColumn('Persistent', row => row.persistent, {help: 'Never freed'}),
      sizeColumn('Level at end', ofCalls('level_at_end'), {
        help: "The allocator's highest level at the end of a call",
      }),
    ],
    rows,
    {order: operatorOrders.totals},
  );
}

function reservedTable(rows) {
  return sortableTable(
    [
      textColumn('Operator', row => row.operator),
      countColumn('Times grown', row => row.reserved_allocations),
      sizeColumn('Reserved', row => row.reserved_allocated),
      countColumn('Times shrunk', row => row.reserved_frees),
      sizeColumn('Given back', row => row.reserved_freed),
      changeColumn('Net', row => row.reserved_net),
    ],
    rows,
    {order: operatorOrders.reserved},
  );
}

function eventRows(operators, selected) {
  const isInside = event => event !== null && event >= selected.begin && event < selected.end;
  const name = index => operators.names[index];
  return operators.blocks
    .map(([operator, size, allocation, release, from, to, by, path]) => ({
      operator: name(operator),
      size,
      allocation,
      release,
      from,
      to,
      by: name(by),
      path: name(path),
    }))
    .filter(row => isInside(row.allocation) || isInside(row.release));
}

function eventsTable(rows) {
  const lasted = row =>
    row.allocation === null || row.release === null ? undefined : difference(row.to, row.from);
  return sortableTable(
    [
      textColumn('Operator', row => row.operator ?? (row.allocation === null ? null : '(no operator)')),
      sizeColumn('Size', row => row.size),
      timeColumn('Allocated at', row => row.from, {
        text: (at, row) => (row.allocation === null ? 'earlier' : timeText(at)),
      }),
      timeColumn('Released at', row => row.to, {
        text: (at, row) => (row.release === null ? 'never' : timeText(at)),
      }),
      timeColumn('Duration', lasted),
      textColumn('Released by', row => row.by),
      textColumn('Path', row => row.path, {style: 'text path'}),
    ],
    rows,
    {order: operatorOrders.events},
  );
}

function sizesTable(slices) {
  const bands = new Map();
  for (const [smallest, count, size] of slices.flatMap(slice => slice.bands)) {
    const band = bands.get(smallest) ?? {smallest, count: 0, size: 0};
    bands.set(smallest, {smallest, count: band.count + count, size: band.size + size});
  }
  const rows = [...bands.values()].sort((a, b) => a.smallest - b.smallest);
  const most = Math.max(...rows.map(row => row.count));
  return sortableTable(
    [
      sizeColumn('From', row => row.smallest),
      sizeColumn('Below', row => row.smallest * 2),
      countColumn('Allocations', row => row.count, {
        text: count => [html('meter', {value: count, max: most}), countText(count)],
      }),
      sizeColumn('Together', row => row.size),
    ],
    rows,
    {order: operatorOrders.sizes},
  );
}

function windowControls(operators, selected, onWindow) {
  if (selected.start_time === null) return remark('Drag across the chart to choose a window.');
  const scale = TIME_UNITS[units.time],
    ends = [selected.start_time, selected.end_time];
  const inputs = ['from', 'to'].map((name, side) =>
    html('input', {
      name,
      type: 'number',
      step: 'any',
      value: +(ends[side] / scale).toFixed(9),
      change: () => {
        const typed = Math.round(inputs[side].valueAsNumber * scale * 1000) / 1000;
        ends[side] = Number.isNaN(typed) ? [-Infinity, Infinity][side] : typed;
        onWindow(
          ends.sort((a, b) => a - b),
          true,
        );
      },
    }),
  );
  const isCoarse = operators.slices.some(slice => slice.end - slice.begin > 1);
  return html(
    'div',
    {class: 'controls'},
    html('label', {}, 'From ', inputs[0]),
    html('label', {}, 'to ', inputs[1], ` ${units.time}`),
    html('button', {name: 'whole', click: () => onWindow(null)}, 'Everything'),
    remark(
      `${plural(selected.end - selected.begin, 'event')}. Or drag across the chart.` +
        (isCoarse ? ` A window widens to the nearest of ${operators.slices.length} slices.` : ''),
    ),
  );
}

function operatorSections(picture, chosen, onWindow) {
  const operators = picture.operators,
    selected = chosen ?? windowOf(operators, [-Infinity, Infinity], false);
  const totals = operatorTotals(operators, selected.slices);
  const pool = totals.filter(row => row.reserved_allocations || row.reserved_frees);
  const kept = operatorTotals(operators, operators.slices).length;
  return [
    section(
      'operators',
      'Operators',
      windowControls(operators, selected, onWindow),
      allocatedTable(totals),
      kept < operators.operator_count &&
        remark(`The ${kept} busiest of ${countText(operators.operator_count)} operators.`),
    ),
    html(
      'div',
      {class: 'pair'},
      section('sizes', 'Sizes of allocations', sizesTable(selected.slices)),
      pool.length > 0 && section('reserved', 'Reserved memory by operator', reservedTable(pool)),
    ),
    picture.paired &&
      section(
        'events',
        'Memory events',
        eventsTable(eventRows(operators, selected)),
        operators.blocks.length < operators.block_count &&
          remark(
            `This page keeps the largest of each slice: ` +
              `${countText(operators.blocks.length)} of ${countText(operators.block_count)}. "pytest-gpumem events" lists all of a trace's.`,
          ),
      ),
  ];
}
