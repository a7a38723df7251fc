// The failures by cause. Each is a button that narrows the list to its tests, and widens it again.

const SHOWN_CAUSES = 3;

// `onPress` gets a cause's index. The element's `select` marks the one that the list is narrowed to.
function causeList(onPress) {
  const buttons = data.causes.map(({headline, source}, index) =>
    html(
      'button',
      {class: 'cause', click: () => onPress(index)},
      html('b', {}, headline),
      source && [' ', html('code', {}, source)],
    ),
  );
  const rest = buttons.slice(SHOWN_CAUSES);
  const box = html(
    'nav',
    {id: 'causes', 'aria-label': 'Causes', hidden: buttons.length === 0},
    buttons.slice(0, SHOWN_CAUSES),
    rest.length > 0 && html('details', {}, html('summary', {}, plural(rest.length, 'more cause')), rest),
  );
  const select = cause =>
    buttons.forEach((button, index) => button.setAttribute('aria-pressed', index === cause));
  return Object.assign(box, {select});
}
