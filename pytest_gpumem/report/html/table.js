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
function sortableTable(columns, rows, {order = {}, decorate = () => {}} = {}) {
  const body = html('tbody');
  const more = html('button', {class: 'more', click: () => addPage()});
  let pending = [];

  function addPage() {
    for (const row of pending.splice(0, PAGE_ROWS)) {
      const line = html(
        'tr',
        {},
        columns.map(column => tableCell(column, row)),
      );
      decorate(line, row);
      body.append(line);
    }
    more.hidden = pending.length === 0;
    more.textContent = `Show more (${plural(pending.length, 'row')} left)`;
  }

  function draw() {
    const column = columns.find(({title}) => title === order.title);
    headings.forEach((heading, index) =>
      heading.setAttribute(
        'aria-sort',
        columns[index] !== column ? 'none' : order.descending ? 'descending' : 'ascending',
      ),
    );
    pending = column ? sortedRows(rows, column, order.descending) : [...rows];
    body.replaceChildren();
    addPage();
  }

  function sortBy(column) {
    order.descending = order.title === column.title ? !order.descending : column.style === 'number';
    order.title = column.title;
    draw();
  }

  const headings = columns.map(column =>
    html(
      'th',
      {class: column.style, title: column.help},
      html('button', {click: () => sortBy(column)}, column.title),
    ),
  );
  draw();
  return html(
    'div',
    {class: 'table'},
    html('table', {}, html('thead', {}, html('tr', {}, headings)), body),
    more,
  );
}
