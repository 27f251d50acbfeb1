// Wires the panels to the frontend.

import { showCharts } from "./activity.js";
import { Lost, Refused, get } from "./api.js";
import { Chat } from "./chat.js";
import { Connection } from "./connection.js";
import { Departures } from "./departures.js";
import { Detail } from "./detail.js";
import { byId } from "./dom.js";
import { showFigures } from "./figures.js";
import { showHealth } from "./health.js";
import { refreshPolicy, withdrawRouterWarning } from "./policy.js";
import { poll } from "./poll.js";
import { showPools } from "./pools.js";
import { RequestList } from "./requests.js";
import { Selection } from "./selection.js";

const INTERVAL_MS = 1000;
const LISTED_REQUESTS = 50;

const departures = new Departures();
const detail = new Detail({ onClose: () => selection.clear() });
const list = new RequestList({
  onPick: (id) => selection.pick(id),
  onTap: (id) => {
    if (id === selection.picked) selection.clear();
    else selection.pick(id, { reveal: true });
  },
});
const selection = new Selection((id, how) => {
  list.select(id);
  detail.select(id, how);
});
const chat = new Chat({ onReply: (id) => selection.suggest(id) });
const connection = new Connection({ onKey: () => refreshNow() });

async function refresh() {
  try {
    // Alone, so that a frontend that is gone or locked is asked only one question.
    const { workers, versions, ...health } = await get("admin/cluster");
    const [activity, { requests }] = await Promise.all([
      get(`admin/activity?seconds=${byId("window").value}`),
      get(`admin/requests?limit=${LISTED_REQUESTS}`),
    ]);
    connection.succeeded();
    showHealth(health);
    showFigures(workers, activity.summary);
    showPools([...workers, ...departures.note(workers)], versions);
    showCharts(activity.samples);
    await list.show(requests);
    if (selection.isVacant && requests.length) selection.suggest(requests[0].id);
    else await detail.refresh();
  } catch (error) {
    if (!(error instanceof Lost || error instanceof Refused)) throw error;
    connection.failed(error);
    withdrawRouterWarning();
  }
}

// Apart from the rest: chatting needs no admin key.
async function refreshModels() {
  const models = await get("v1/models").catch(() => null);
  if (models) chat.offer(models.data.filter(({ task }) => !task || task === "generate"));
}

const refreshNow = poll(INTERVAL_MS, refresh);
poll(2 * INTERVAL_MS, refreshPolicy); // A standalone router can be slow while the frontend is well.
poll(2 * INTERVAL_MS, refreshModels);
byId("window").addEventListener("change", refreshNow);
for (const panel of [byId("recent"), byId("detail")]) {
  panel.addEventListener("keydown", ({ key }) => key === "Escape" && selection.clear());
}
