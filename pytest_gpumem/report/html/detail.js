// One test, or one trace: why it failed, its figures, its chart and its tables.

const FIGURES = [
  ['peak', 'Peak', 'The most that its own allocations held at one time'],
  ['unreleased', 'Unreleased', 'Its own allocations that were never freed'],
  ['allocations', 'Allocations', 'How many it made'],
  ['earlier_freed', 'Earlier, freed', 'Older memory that it freed'],
  ['workspace', 'Workspace', 'Lasting cuBLAS workspaces, which count in no other figure'],
  ['start', 'Device at start', 'The whole process'],
  ['device_peak', 'Device peak', 'The whole process'],
  ['reserved', 'Reserved', "The most that the allocator's pool held"],
];
const GROUPS = {site: 'Site', operator: 'Operator', nothing: 'Allocations'};

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), letter => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream('deflate'))).json();
}

const FIGURE_NAMES = {
  peak: 'Peak',
  unreleased: 'Unreleased memory',
  reserved_peak: 'Reserved memory',
  held: 'Held memory',
  footprint: 'Footprint',
};

function violationTexts(violation) {
  const {figure, fixture, sites, details} = violation;
  // The sections below have the lines of the body's own peak and unreleased memory.
  const lines = fixture || !['peak', 'unreleased'].includes(figure) ? sites : [];
  return problemTexts({text: violationText(violation), place: null, sites: lines, details});
}

function violationText({figure, limit, actual, device, region, fixture, baseline}) {
  const owner = fixture ? ` of fixture ${fixture}` : region === null ? '' : ` of region ${region}`;
  const what = `${FIGURE_NAMES[figure]}${owner}`;
  const rule =
    baseline === null
      ? `budget of ${sizeText(limit)}`
      : `limit of ${sizeText(limit)} (baseline ${sizeText(baseline)})`;
  return `${what}${device ? ` on ${device}` : ''} is ${sizeText(actual)}, ${sizeText(actual - limit)} over its ${rule}.`;
}

function problemTexts({text, place, sites, details}) {
  const lines = sites.flatMap(({path, lines}) =>
    lines.map(({line, size, source}) => `${path}:${line}: ${sizeText(size)}  ${source}`),
  );
  return [place === null ? text : `${text} See ${place}`, ...lines.slice(0, 4), ...details];
}

function figureTiles(figures) {
  return html(
    'dl',
    {class: 'figures'},
    FIGURES.map(([name, title, help]) =>
      html(
        'div',
        {title: help},
        html('dt', {}, title),
        html('dd', {id: name}, (name === 'allocations' ? countText : sizeText)(figures[name])),
      ),
    ),
  );
}

// As `match_devices` does: by index if the baseline's devices are among those used, else by order.
function baselineOf({baseline, devices}, device) {
  const used = Object.keys(devices)
    .filter(name => devices[name].allocations !== 0)
    .sort((a, b) => a.localeCompare(b, 'en', {numeric: true}));
  const stored = (baseline?.device_indices ?? []).map(index => `cuda:${index}`);
  const names = stored.length > 0 && stored.every(name => used.includes(name)) ? stored : used;
  return (baseline?.devices.length ? baseline.devices : [baseline])[used.length ? names.indexOf(device) : 0];
}

function limitsOf(subject, device) {
  const entry = baselineOf(subject, device);
  return [
    {name: 'baseline', size: entry?.peak},
    {name: 'budget', size: subject.budgets?.max_peak},
  ].filter(({size}) => size != null);
}

// The gate's blame has source lines, but only a picture has each of several devices.
function shareRows(subject, figure, shares) {
  const blame = subject[`${figure}_blame`] ?? [];
  if (shares && (blame.length === 0 || Object.keys(subject.devices).length > 1)) {
    return shares.map(([name, line, size, count]) => ({
      name,
      size,
      count,
      lines: line ? [{line, size}] : [],
      isPart: true,
    }));
  }
  if (blame.length > 0) return blame.map(({site, ...rest}) => ({name: site, ...rest}));
  return Object.entries(subject[`${figure}_sites`] ?? {}).map(([name, size]) => ({
    name,
    size,
    count: null,
    lines: [],
  }));
}

function sharesTable(subject, figure, rows, picture) {
  const before = new Map(Object.entries(subject.baseline?.[`${figure}_sites`] ?? {}));
  const layers = picture?.curve?.layers.map(layer => layer.name) ?? [];
  const place = (name, row) => [
    layers.includes(name) && swatch(layers.indexOf(name)),
    name,
    row.lines
      .slice(0, 3)
      .map(({line, size, source}) =>
        html(
          'div',
          {class: 'source'},
          `line ${line}${row.lines.length > 1 ? ` (${sizeText(size)})` : ''}`,
          source && [': ', html('code', {}, source)],
        ),
      ),
  ];
  // A baseline keeps only its largest sites, so a missing one is 0 only when those are the whole.
  const isWhole = [...before.values()].reduce((sum, size) => sum + size, 0) === subject.baseline?.[figure];
  const baseline = row => before.get(row.name) ?? (isWhole ? 0 : null);
  const canCompare = subject.baseline && !rows.some(row => row.isPart);
  return sortableTable(
    [
      textColumn(rows.some(row => row.isPart) ? GROUPS[picture.grouped_by] : 'Site', row => row.name, {
        text: place,
      }),
      sizeColumn('Size', row => row.size),
      countColumn('Count', row => row.count),
      ...(canCompare
        ? [
            sizeColumn('Baseline', baseline),
            changeColumn('Change', row => difference(row.size, baseline(row))),
          ]
        : []),
    ],
    rows,
  );
}

function sharesSection(subject, figure, title, figures, picture) {
  const rows = shareRows(subject, figure, picture?.[figure === 'peak' ? 'at_peak' : figure]);
  const absence =
    figures[figure] === 0
      ? 'Nothing.'
      : picture?.curve && !picture.paired
        ? 'Unknown: the trace has no addresses to pair allocations with frees.'
        : 'Unknown.';
  return section(
    `${figure}-sites`,
    title,
    rows.length > 0 ? sharesTable(subject, figure, rows, picture) : remark(absence),
  );
}

function holdersSection({holders = []}) {
  return (
    holders.length > 0 &&
    section(
      'holders',
      'What holds the unreleased memory',
      sortableTable(
        [
          textColumn('Site', row => row.site),
          textColumn('Tensor', row => row.tensor),
          sizeColumn('Size', row => row.size),
          countColumn('Count', row => row.count),
          textColumn('Held by', row => row.path, {
            text: path => (path === null ? 'No holder was found' : html('code', {}, path)),
          }),
        ],
        holders,
      ),
    )
  );
}

function regionsSection({regions = {}, baseline, budgets}, picture) {
  const before = new Map(Object.entries(baseline?.regions ?? {})),
    limits = new Map(Object.entries(budgets?.regions ?? {}));
  return (
    Object.keys(regions).length > 0 &&
    section(
      'regions',
      'Regions',
      sortableTable(
        [
          textColumn('Region', ([name]) => name),
          sizeColumn('Peak', ([, region]) => region.peak),
          sizeColumn('Baseline', ([name]) => before.get(name)?.peak),
          sizeColumn('Budget', ([name]) => limits.get(name)),
        ],
        Object.entries(regions),
      ),
      picture?.region_count > picture?.regions.length &&
        remark(
          `The chart marks the longest ${picture.regions.length} of ${plural(picture.region_count, 'region')}.`,
        ),
    )
  );
}

function gpuTimeSection(times = {}) {
  const column = (title, name, help) => timeColumn(title, ([, time]) => time[name], {help});
  return (
    Object.keys(times).length > 0 &&
    section(
      'gpu-time',
      'GPU time',
      sortableTable(
        [
          textColumn('Device', ([device]) => device),
          column('Busy', 'busy', 'A kernel, a copy or a set was running'),
          column('Memory traffic', 'memory', 'A copy or a set was running; part of busy'),
          column('Idle', 'idle', 'Nothing was running, between the first work and the last'),
        ],
        Object.entries(times),
      ),
    )
  );
}

function whyNoChart(subject, picture) {
  if (subject.damage)
    return `No chart: its data in the report is damaged (${subject.damage}). Run the test again.`;
  if (picture?.unknown_because) return `No chart: ${picture.unknown_because}`;
  if (!subject.picture) return 'No chart was recorded for this test. Run it with --gpumem-html=PATH.';
  return picture?.curve && picture.curve.positions.length > 1
    ? null
    : 'No chart: no memory events were recorded.';
}

// `view` holds the reader's choices: the device, the axis and the window.
function drawDetail(container, subject, pictures, view) {
  const redraw = changes => {
    const focused = container.contains(document.activeElement) && document.activeElement.name;
    drawDetail(container, subject, pictures, Object.assign(view, changes));
    if (focused) container.querySelector(`[name="${focused}"]`)?.focus({preventScroll: true});
  };
  const devices = Object.keys({...subject.devices, ...pictures?.devices});
  const rank = name => (name === 'cpu' ? -1 : (subject.devices[name]?.peak ?? 0));
  const device = view.device ?? [...devices].sort((a, b) => rank(b) - rank(a))[0];
  const picture = pictures?.devices[device],
    figures = subject.devices[device] ?? subject;
  const excuse = whyNoChart(subject, picture),
    hasTimes = !excuse && picture.curve.times !== null;
  const onWindow = (range, byTime) => redraw({selected: range && windowOf(picture.operators, range, byTime)});
  put(
    container,
    subject.nodeid !== undefined && html('h2', {}, statusBadge(subject), ' ', subject.nodeid),
    messages('violations', [
      ...(subject.violations ?? []).flatMap(violationTexts),
      ...(subject.problems ?? []).flatMap(problemTexts),
      ...(subject.status === 'out-of-memory' ? [] : (picture?.out_of_memory ?? [])).map(
        ([, size]) => `Out of memory: a request for ${sizeText(size)} failed.`,
      ),
    ]),
    messages('notes', [
      ...(subject.judged === false ? ['The test did not run to its end, so these figures are never recorded.'] : []),
      ...(subject.hints ?? []),
      ...(subject.notes ?? []),
    ]),
    figureTiles(figures),
    html(
      'div',
      {class: 'controls'},
      devices.length > 0 &&
        choice('Device', 'device', devices, device, name => redraw({device: name, selected: null})),
      hasTimes && choice('Across', 'axis', ['time', 'events'], view.axis, axis => redraw({axis})),
    ),
    excuse
      ? html('p', {id: 'no-chart', class: 'remark'}, excuse)
      : memoryChart(picture, {
          limits: limitsOf(subject, device),
          byTime: hasTimes && view.axis === 'time',
          selected: view.selected,
          width: Math.max(container.clientWidth, 320),
          onDrag: picture.operators && onWindow,
        }),
    html(
      'div',
      {class: 'pair'},
      sharesSection(subject, 'peak', 'At the peak', figures, picture),
      sharesSection(subject, 'unreleased', 'Unreleased', figures, picture),
    ),
    holdersSection(subject),
    html('div', {class: 'pair'}, regionsSection(subject, picture), gpuTimeSection(pictures?.gpu_time)),
    picture?.operators && operatorSections(picture, view.selected, onWindow),
  );
}
