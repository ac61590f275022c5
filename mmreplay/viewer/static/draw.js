// Asking the server, and making elements. Text only ever enters the page as text nodes.

export const $ = (id) => document.getElementById(id);

export async function ask(question, query = {}) {
  const response = await fetch(`api/${question}?${new URLSearchParams(query)}`).catch(() => {
    throw new Error("The server does not answer. Has `mmreplay view` stopped?");
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

export function report(error) {
  $("problem").hidden = !error;
  $("problem").textContent = error?.message ?? "";
}

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export function list(id, pairs) {
  $(id).replaceChildren(...pairs.flatMap(([name, value]) => [element("dt", name), element("dd", value)]));
}

// A format is slow to make, so all are made while the page waits for its first answer.
const format = (options) => new Intl.NumberFormat("en", options).format;
const [small, large] = [format({ maximumSignificantDigits: 4 }), format({ maximumFractionDigits: 0 })];
const brief = format({ notation: "compact", maximumSignificantDigits: 3 });
export const rounded = format({ maximumSignificantDigits: 3 });

export const number = (value) => (value === null ? "not finite" : (Math.abs(value) < 1000 ? small : large)(value));

export function picture({ height, width, bytes }) {
  const canvas = Object.assign(element("canvas"), { height, width });
  const values = atob(bytes);
  const channels = values.length / (height * width);
  const image = new ImageData(width, height);
  for (let pixel = 0; pixel < height * width; pixel++) {
    for (let c = 0; c < 3; c++) image.data[4 * pixel + c] = values.charCodeAt(channels * pixel + (c % channels));
    image.data[4 * pixel + 3] = 255;
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

const [LEFT, RIGHT, TOP, BOTTOM] = [40, 256, 8, 94];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);

function scale(values, from, to) {
  const finite = values.filter((value) => value !== null);
  const [low, high] = finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 0];
  const place = (value) => from + (to - from) * (high > low ? (value - low) / (high - low) : 0.5);
  return { low, high, place };
}

function figure(title, y, shapes) {
  const axes = [...new Set([y.low, y.high])].flatMap((value) => [
    shape("line", { x1: LEFT, x2: RIGHT, y1: y.place(value), y2: y.place(value) }),
    label(LEFT - 4, y.place(value) + 3, "end", brief(value)),
  ]);
  const drawing = shape("svg", { viewBox: "0 0 260 110", role: "img", "aria-label": title }, ...axes, ...shapes);
  return element("figure", element("figcaption", title), drawing);
}

function histogram({ title, bars }) {
  const y = scale([0, ...bars.map(([, count]) => count)], BOTTOM, TOP);
  const width = (RIGHT - LEFT) / bars.length;
  const every = Math.ceil((Math.max(...bars.map(([name]) => name.length)) * 6 + 8) / width);
  const shapes = bars.flatMap(([name, count], i) => {
    const height = Math.max(BOTTOM - y.place(count), count ? 1.5 : 0); // a rare value stays visible
    const box = { x: LEFT + width * (i + 0.1), y: BOTTOM - height, width: width * 0.8, height };
    const bar = shape("rect", box, shape("title", {}, `${name}: ${number(count)}`));
    return i % every ? [bar] : [bar, label(LEFT + width * (i + 0.5), 107, "middle", name)];
  });
  return figure(title, y, shapes);
}

function plot({ title, x: xs, lines, band = [] }) {
  const [x, y] = [scale(xs, LEFT, RIGHT), scale([...lines, ...band].flat(), BOTTOM, TOP)];
  const points = (line) => line.flatMap((value, i) => (value === null ? [] : [[x.place(xs[i]), y.place(value)]]));
  const shapes = lines.map((line, i) => {
    const [[cx, cy] = [], second] = points(line);
    const drawn = cx && !second ? shape("circle", { cx, cy, r: 2 }) : shape("polyline", { points: points(line).join(" ") });
    if (lines.length > 1) drawn.style.stroke = `hsl(${215 + i * 137.5} 65% 52%)`;
    drawn.append(shape("title", {}, `${title} [${i}]`));
    return drawn;
  });
  if (band.length) shapes.unshift(shape("polygon", { points: [...points(band[0]), ...points(band[1]).reverse()].join(" ") }));
  const cursor = shape("line", { class: "cursor", y1: TOP, y2: BOTTOM, visibility: "hidden" });
  const ends = [label(LEFT, 107, "start", brief(x.low)), label(RIGHT, 107, "end", brief(x.high))];
  const made = figure(title, y, [...shapes, ...ends, cursor]);
  made.mark = (at) => {
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x.place(at));
    cursor.removeAttribute("visibility");
  };
  return made;
}

export const chart = (data) => (data.bars ? histogram(data) : plot(data));
