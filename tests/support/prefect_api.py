import re

import httpx

from support import wait_for

FINAL = {"COMPLETED", "FAILED", "CRASHED", "CANCELLED"}


class PrefectApi:
    def __init__(self, url, auth=None):
        self.client = httpx.Client(base_url=url, timeout=60, auth=auth)

    def post(self, path, body):
        return self.client.post(path, json=body).raise_for_status().json()

    def last_run(self):
        return self.post("/flow_runs/filter", {"sort": "EXPECTED_START_TIME_DESC", "limit": 1})[0]

    def runs(self, flow):
        """Those that have begun, the earliest first."""
        begun = {"start_time": {"is_null_": False}}
        return self.post(
            "/flow_runs/filter", {"flows": {"name": {"any_": [flow]}}, "flow_runs": begun, "sort": "START_TIME_ASC"}
        )

    def ended(self, run_id, seconds=120):
        def read():
            run = self.client.get(f"/flow_runs/{run_id}").json()
            return run if run["state_type"] in FINAL else None

        return wait_for(read, seconds, every=0.5)

    def artifacts(self, run, kind="markdown"):
        found = self.post("/artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run["id"]]}}})
        data = [artifact["data"] for artifact in found if artifact["type"] == kind]
        return [" ".join(each.replace("`", " ").split()) for each in data] if kind == "markdown" else data

    def log(self, run):
        """Once its last line has arrived."""

        def read():
            lines = self.post("/logs/filter", {"logs": {"flow_run_id": {"any_": [run["id"]]}}})
            own = [line["message"] for line in lines if not line["task_run_id"]]
            return any(map(re.compile("Finished in state").match, own)) and "\n".join(line["message"] for line in lines)

        return wait_for(read, every=0.5)

    def tasks(self, name, count):
        """The last flow run's tasks of this name, once `count` have ended: their states arrive after the fact."""
        query = {"flow_runs": {"id": {"any_": [self.last_run()["id"]]}}}

        def ended():
            runs = [run for run in self.post("/task_runs/filter", query) if run["task_key"].startswith(f"{name}-")]
            return runs if len(runs) >= count and all(run["state_type"] in FINAL for run in runs) else None

        return wait_for(ended)

    def states(self, name, count):
        return sorted(run["state_name"] for run in self.tasks(name, count))

    def history(self, task_run):
        states = self.client.get("/task_run_states/", params={"task_run_id": task_run["id"]}).json()
        return [state["name"] for state in sorted(states, key=lambda state: state["timestamp"])]
