// Wires the panels to the frontend.

import { showCharts } from "./activity.js";
import { Lost, Refused, get } from "./api.js";
import { Chat } from "./chat.js";
import { Connection } from "./connection.js";
import { Departures } from "./departures.js";
import { Detail } from "./detail.js";
import { byId, html, render } from "./dom.js";
import { showFigures } from "./figures.js";
import { showHealth } from "./health.js";
import { poll } from "./poll.js";
import { showPools } from "./pools.js";
import { RequestList } from "./requests.js";
import { Selection } from "./selection.js";

const INTERVAL_MS = 1000;
const LISTED_REQUESTS = 50;

const departures = new Departures();
const detail = new Detail();
const list = new RequestList();
const selection = new Selection((id) => {
  list.select(id);
  detail.select(id);
});
const chat = new Chat({ onReply: (id) => selection.suggest(id) });
const connection = new Connection({ onKey: () => refreshNow() });

async function refresh() {
  try {
    // Alone, so that a frontend that is gone or locked is asked only one question.
    const { workers, ...health } = await get("admin/cluster");
    const [activity, { requests }] = await Promise.all([
      get(`admin/activity?seconds=${byId("window").value}`),
      get(`admin/requests?limit=${LISTED_REQUESTS}`),
    ]);
    connection.succeeded();
    showHealth(health);
    showFigures(workers, activity.summary);
    showPools([...workers, ...departures.note(workers)]);
    showCharts(activity.samples);
    list.show(requests);
    if (!selection.id && requests.length) selection.suggest(requests[0].id);
    else await detail.refresh();
  } catch (error) {
    if (!(error instanceof Lost || error instanceof Refused)) throw error;
    connection.failed(error);
  }
}

// Apart from the rest: a standalone router can be down while the frontend is well.
async function refreshPolicy() {
  const fact = (name, value) => html("span", `${name} `, html("b", value));
  try {
    const { mode, disaggregation } = await get("admin/router");
    render(byId("policy"), fact("routing", mode), fact("disaggregation", disaggregation));
  } catch (error) {
    const isRouterDown = error.status === 503 || (error instanceof Lost && connection.isLive);
    render(byId("policy"), isRouterDown && html("span.bad", "router unavailable"));
  }
}

// Apart too: chatting needs no admin key.
async function refreshModels() {
  const models = await get("v1/models").catch(() => null);
  if (models) chat.offer(models.data.filter(({ task }) => !task || task === "generate"));
}

const refreshNow = poll(INTERVAL_MS, refresh);
poll(2 * INTERVAL_MS, refreshPolicy);
poll(2 * INTERVAL_MS, refreshModels);
byId("window").addEventListener("change", refreshNow);
