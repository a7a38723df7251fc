// Build elements. Strings always become text, never markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === 'function') node.addEventListener(name, value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  return put(node, ...children);
}

// Children may be nested lists, and what is null or false is left out.
function put(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(child => child != null && child !== false));
  return node;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);
}

function choice(label, name, options, current, onChange, textOf = option => option) {
  const select = html(
    'select',
    {name, change: () => onChange(select.value)},
    options.map(option => html('option', {value: option, selected: option === current}, textOf(option))),
  );
  return html('label', {}, `${label} `, select);
}

// A listener for keydown, from a table of keys. With Alt or the like, a key is left to the browser.
function onKeys(actions) {
  return event => {
    if (!Object.hasOwn(actions, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    actions[event.key](event);
  };
}

function section(name, title, ...children) {
  return html('section', {id: name}, html('h3', {}, title), children);
}

function remark(text) {
  return html('p', {class: 'remark'}, text);
}

function messages(kind, texts) {
  return (
    texts.length > 0 &&
    html(
      'ul',
      {class: kind},
      texts.map(text => html('li', {}, text)),
    )
  );
}
