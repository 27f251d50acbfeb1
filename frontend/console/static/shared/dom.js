// Building and updating elements. Strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

/** An element: `html("a.quiet", {href}, "text")`. The attributes may be left out. */
export const html = (...parts) => build("http://www.w3.org/1999/xhtml", ...parts);
export const svg = (...parts) => build("http://www.w3.org/2000/svg", ...parts);

function build(namespace, selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS(namespace, tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) setAttribute(element, name, String(value));
  }
  element.append(...present(children));
  return element;
}

function setAttribute(element, name, value) {
  // The Content-Security-Policy refuses a style attribute, but allows the style object.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/** Flattens lists, and drops what `condition && child` leaves behind. */
const present = (children) => children.flat(Infinity).filter(Boolean);

/**
 * Make `parent` hold `children`, changing as little as possible, so that focus, selected text and
 * scroll positions outlive a poll. A child is matched by its `data-key`, or else by its place.
 * Listeners are not carried over: put them on an ancestor.
 */
export function render(parent, ...children) {
  const fresh = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const unused = new Set(parent.childNodes);
  const nodes = fresh.map((node) => {
    const old = [...unused].find((each) => isSame(each, node));
    unused.delete(old);
    return old ? update(old, node) : node;
  });
  for (const node of unused) node.remove();
  nodes.forEach((node, place) => {
    const occupant = parent.childNodes[place] ?? null;
    if (occupant !== node) parent.insertBefore(node, occupant);
  });
}

const isSame = (a, b) => a.nodeName === b.nodeName && a.dataset?.key === b.dataset?.key;

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return old;
  if (old instanceof Text) {
    old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  render(old, ...fresh.childNodes);
  return old;
}
