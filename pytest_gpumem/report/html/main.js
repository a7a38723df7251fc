// The page: its heading, the table of tests, and which test is shown.

const STATUSES = [
  'out-of-memory',
  'growing',
  'over-budget',
  'regressed',
  'no-baseline',
  'unmeasured',
  'new',
  'improved',
  'ok',
];
const data = JSON.parse(document.getElementById('data').textContent);
const testsBox = html('div', {id: 'tests'}),
  detailBox = html('main', {id: 'detail'});
const listing = {search: '', status: 'all', order: {}};
let shown = null;

function statusBadge({status}) {
  return html('span', {class: `status ${status}`}, status);
}

function linkTo(test) {
  // A lone surrogate, from a file name that is not UTF-8, can't be put in an address.
  return `#${encodeURIComponent(test.nodeid.replace(/\p{Surrogate}/gu, '?'))}`;
}

function testColumns() {
  const change = test => (test.baseline ? difference(test.peak, test.baseline.peak) : undefined);
  const percent = (size, test) =>
    size && test.baseline.peak ? ` (${((100 * size) / test.baseline.peak).toFixed(1)}%)` : '';
  return [
    textColumn('Test', test => test.nodeid, {text: (name, test) => html('a', {href: linkTo(test)}, name)}),
    textColumn('Status', test => test.status, {
      text: (_, test) => statusBadge(test),
      key: test => STATUSES.indexOf(test.status),
    }),
    sizeColumn('Peak', test => test.peak),
    sizeColumn('Baseline', test => test.baseline?.peak),
    changeColumn('Change', change, {text: (size, test) => changeText(size) + percent(size, test)}),
    sizeColumn('Budget', test => test.budgets.max_peak ?? undefined),
    sizeColumn('Unreleased', test => test.unreleased),
    countColumn('Allocations', test => test.allocations),
  ];
}

function drawTests() {
  const matching = data.tests.filter(
    test =>
      ['all', test.status].includes(listing.status) && test.nodeid.toLowerCase().includes(listing.search),
  );
  const decorate = (line, test) => {
    line.classList.toggle('shown', test === shown?.subject);
    line.addEventListener('click', () => {
      testsBox.querySelector('.shown')?.classList.remove('shown');
      line.classList.add('shown');
      show(test);
      location.hash = linkTo(test);
    });
  };
  put(
    testsBox,
    matching.length > 0
      ? sortableTable(testColumns(), matching, {order: listing.order, decorate})
      : remark(data.tests.length > 0 ? 'No test matches.' : 'No test was measured.'),
  );
}

function drawShown() {
  if (shown?.isReady) drawDetail(detailBox, shown.subject, shown.pictures, shown.view);
}

async function show(subject) {
  // A dry run's times say little.
  const mine = (shown = {subject, view: {axis: shown?.view.axis ?? (data.dry_run ? 'events' : 'time')}});
  detailBox.setAttribute('aria-busy', true);
  try {
    mine.pictures = subject.picture && (await unpack(subject.picture));
    mine.isReady = true;
    drawShown();
  } catch (error) {
    Object.assign(mine, {pictures: null, isReady: true});
    subject.damage = error.message;
    drawShown();
  }
  if (mine === shown) detailBox.setAttribute('aria-busy', false);
}

function showLinked() {
  if (shown && location.hash === linkTo(shown.subject)) return;
  const test = data.tests.find(other => linkTo(other) === location.hash) ?? data.tests[0];
  if (test) show(test);
  drawTests();
}

function testFilters() {
  const search = html('input', {
    name: 'search',
    type: 'search',
    placeholder: 'Find a test',
    'aria-label': 'Find a test',
    input: () => {
      listing.search = search.value.toLowerCase();
      drawTests();
    },
  });
  const counts = STATUSES.map(status => [
    status,
    data.tests.filter(test => test.status === status).length,
  ]).filter(([, count]) => count > 0);
  return [
    search,
    choice('Status', 'status', ['all', ...counts.map(([status]) => status)], 'all', status => {
      listing.status = status;
      drawTests();
    }),
    remark(
      [
        plural(data.tests.length, 'test'),
        ...counts.map(([status, count]) => `${countText(count)} ${status}`),
      ].join(' · '),
    ),
  ];
}

function unitChoice(label, kind, options) {
  return choice(label, `${kind}-unit`, options, units[kind], unit => {
    units[kind] = unit;
    if (data.tests) drawTests();
    drawShown();
  });
}

document.body.append(
  html(
    'div',
    {id: 'page'},
    html(
      'header',
      {},
      html('h1', {}, data.title),
      remark(data.facts.join(' · ')),
      html(
        'div',
        {class: 'controls'},
        unitChoice('Sizes', 'size', ['auto', ...Object.keys(SIZE_UNITS)]),
        unitChoice('Times', 'time', Object.keys(TIME_UNITS)),
      ),
    ),
    data.dry_run != null &&
      html(
        'p',
        {id: 'dry-run'},
        `Dry run for ${data.dry_run}: no GPU was used. ` +
          'Sizes are what torch asked its allocator for, and times are not those of a GPU.',
      ),
    messages('notes', data.notes),
    data.tests && [html('div', {class: 'controls'}, testFilters()), testsBox],
    detailBox,
  ),
);

let drawnWidth = detailBox.clientWidth;
new ResizeObserver(() => {
  if (detailBox.clientWidth !== drawnWidth) requestAnimationFrame(drawShown);
  drawnWidth = detailBox.clientWidth;
}).observe(detailBox);

if (data.tests) {
  const urgency = test => Math.min(STATUSES.indexOf(test.status), STATUSES.indexOf('new'));
  data.tests.sort((a, b) => urgency(a) - urgency(b) || (b.peak ?? 0) - (a.peak ?? 0));
  addEventListener('hashchange', showLinked);
  showLinked();
} else {
  show(data.trace);
}
