// Sortable tables that draw a page of rows at a time.
//
// A column has a `title`, a `value` of a row, and maybe a `text` for that value, a `help` and a `style`.
// A value of null is unknown. One of undefined doesn't apply, and is left blank.

const PAGE_ROWS = 200;

const textColumn = (title, value, more) => ({
  title,
  value,
  style: 'text',
  text: text => text ?? '?',
  ...more,
});
const countColumn = (title, value, more) => ({title, value, style: 'number', text: countText, ...more});
const timeColumn = (title, value, more) => countColumn(title, value, {text: timeText, ...more});
const sizeColumn = (title, value, more) =>
  countColumn(title, value, {text: size => sizeText(size), isSize: true, ...more});
const changeColumn = (title, value, more) => sizeColumn(title, value, {text: changeText, ...more});

function tableCell(column, row) {
  const value = column.value(row);
  const title = column.isSize && value != null && `${countText(value)} bytes`;
  return html('td', {class: column.style, title}, value === undefined ? '' : column.text(value, row));
}

function sortedRows(rows, column, descending) {
  const key = column.key ?? column.value;
  return [...rows].sort((first, second) => {
    const a = key(first),
      b = key(second);
    if (a == null || b == null) return (a == null) - (b == null);
    return (a < b ? -1 : a > b ? 1 : 0) * (descending ? -1 : 1);
  });
}

// `order` outlives the table, so a caller that draws it again keeps the reader's sorting.
// The element also has `sorted()`, its rows in order, and `reveal(row)`, which draws one and scrolls to it.
function sortableTable(columns, rows, {order = {}, decorate = () => {}, onSort = () => {}} = {}) {
  const body = html('tbody');
  const more = html('button', {class: 'more', click: () => addPage()});
  let sorted = rows;

  function addPage() {
    for (const row of sorted.slice(body.rows.length, body.rows.length + PAGE_ROWS)) {
      const line = html(
        'tr',
        {},
        columns.map(column => tableCell(column, row)),
      );
      decorate(line, row);
      body.append(line);
    }
    more.hidden = body.rows.length === sorted.length;
    more.textContent = `Show more (${plural(sorted.length - body.rows.length, 'row')} left)`;
  }

  function draw() {
    const column = columns.find(({title}) => title === order.title);
    headings.forEach((heading, index) =>
      heading.setAttribute(
        'aria-sort',
        columns[index] !== column ? 'none' : order.descending ? 'descending' : 'ascending',
      ),
    );
    sorted = column ? sortedRows(rows, column, order.descending) : rows;
    body.replaceChildren();
    addPage();
  }

  function sortBy(column) {
    order.descending = order.title === column.title ? !order.descending : column.style === 'number';
    order.title = column.title;
    draw();
    box.scrollTop = 0;
    onSort();
  }

  // Not with scrollIntoView, which would move the page too.
  function reveal(row) {
    const index = sorted.indexOf(row);
    while (body.rows.length <= index) addPage();
    const line = body.rows[index];
    const highest = line.offsetTop - head.offsetHeight,
      lowest = line.offsetTop + line.offsetHeight - box.clientHeight;
    box.scrollTop = Math.min(Math.max(box.scrollTop, lowest), highest);
  }

  const headings = columns.map(column =>
    html(
      'th',
      {class: column.style, title: column.help},
      html('button', {click: () => sortBy(column)}, column.title),
    ),
  );
  const head = html('thead', {}, html('tr', {}, headings));
  const box = html('div', {class: 'table'}, html('table', {}, head, body), more);
  draw();
  return Object.assign(box, {sorted: () => sorted, reveal});
}

function titledTable(name, title, columns, rows, ...more) {
  return rows.length > 0 && section(name, title, sortableTable(columns.filter(Boolean), rows), more);
}
