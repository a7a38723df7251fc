// The tables of one test: the sites behind a figure, holders, regions, fixtures and GPU time.

const GROUPS = {site: 'Site', operator: 'Operator', nothing: 'Allocations'};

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
  const place = (name, row) => [
    swatchOf(picture?.curve, name),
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

function sharesSection(subject, figure, title, device, picture) {
  const rows = shareRows(subject, figure, picture?.[figure === 'peak' ? 'at_peak' : figure]);
  const elsewhere = Object.entries(subject.devices)
    .filter(([name, figures]) => name !== device && figures[figure] > 0)
    .map(([name, figures]) => ` ${name} has ${sizeText(figures[figure])}.`);
  const isNothing = (subject.devices[device] ?? subject)[figure] === 0;
  const absence = isNothing
    ? `Nothing${elsewhere.length > 0 ? ` on ${device}` : ''}.${elsewhere.join('')}`
    : picture?.curve && !picture.paired
      ? 'Unknown: the trace has no addresses to pair allocations with frees.'
      : 'Unknown.';
  return section(
    `${figure}-sites`,
    title,
    rows.length > 0 && !isNothing ? sharesTable(subject, figure, rows, picture) : remark(absence),
  );
}

function holdersSection({holders = []}) {
  return titledTable(
    'holders',
    'What holds the unreleased memory',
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
  );
}

// A figure's column, and those of its baseline and its change if any row has one.
function comparedColumns(title, rows, now, before) {
  const change = row => (before(row) === undefined ? undefined : difference(now(row), before(row)));
  const isCompared = rows.some(row => before(row) !== undefined);
  return [
    sizeColumn(title, now),
    ...(isCompared ? [sizeColumn('Baseline', before), changeColumn('Change', change)] : []),
  ];
}

function regionsSection({regions = {}, baseline, budgets}, picture) {
  const rows = Object.entries(regions),
    before = new Map(Object.entries(baseline?.regions ?? {})),
    limits = new Map(Object.entries(budgets?.regions ?? {}));
  return titledTable(
    'regions',
    'Regions',
    [
      textColumn('Region', ([name]) => name),
      ...comparedColumns(
        'Peak',
        rows,
        ([, region]) => region.peak,
        ([name]) => before.get(name)?.peak,
      ),
      limits.size > 0 && sizeColumn('Budget', ([name]) => limits.get(name)),
    ],
    rows,
    picture?.region_count > picture?.regions.length &&
      remark(
        `The chart marks the longest ${picture.regions.length} of ${plural(picture.region_count, 'region')}.`,
      ),
  );
}

function fixturesSection({fixtures = {}, baseline}) {
  const rows = Object.entries(fixtures),
    before = new Map(Object.entries(baseline?.fixtures ?? {}));
  return titledTable(
    'fixtures',
    'Fixtures',
    [
      textColumn('Fixture', ([name]) => name),
      textColumn('Scope', ([, fixture]) => fixture.scope),
      sizeColumn('Peak', ([, fixture]) => fixture.peak, {help: 'In its set-up'}),
      ...comparedColumns(
        'Held',
        rows,
        ([, fixture]) => fixture.held,
        ([name]) => before.get(name)?.held,
      ),
      sizeColumn('Unreleased', ([, fixture]) => fixture.unreleased, {help: 'After its own teardown'}),
    ],
    rows,
  );
}

function gpuTimeSection(times = {}) {
  const column = (title, name, help) => timeColumn(title, ([, time]) => time[name], {help});
  return titledTable(
    'gpu-time',
    'GPU time',
    [
      textColumn('Device', ([device]) => device),
      column('Busy', 'busy', 'A kernel, a copy or a set was running'),
      column('Memory traffic', 'memory', 'A copy or a set was running; part of busy'),
      column('Idle', 'idle', 'Nothing was running, between the first work and the last'),
    ],
    Object.entries(times),
  );
}

function gpuWorkSection(work = []) {
  return titledTable(
    'gpu-work',
    'The longest work on the GPU',
    [
      textColumn('Kernel, copy or set', ([, name]) => name),
      textColumn('Launched by', ([, , path]) => path, {style: 'text path'}),
      textColumn('Device', ([device]) => device, {style: 'label'}),
      countColumn('Count', ([, , , count]) => count),
      timeColumn('Together', ([, , , , time]) => time),
    ],
    work,
  );
}
