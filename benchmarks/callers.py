"""A job as other callers than the command line start it, and a plain copy as a floor: `callers.py HOW WORDS ...`."""

import os
import sys
import time

import yaml


def _keys(words: list[str]) -> dict[str, object]:
    return {key: yaml.safe_load(value) for key, _, value in (word.partition("=") for word in words)}


def python(job: str, *words: str) -> None:
    import feedmill

    feedmill.run(job, **_keys(words))


def served(job: str, *words: str) -> None:
    """As the UI does it, while `feedmill up` runs."""
    import httpx

    from feedmill.jobs import JOBS

    config = JOBS[job].config.parse(_keys(words)).model_dump(mode="json", exclude_unset=True)
    with httpx.Client(base_url=os.environ["PREFECT_API_URL"]) as client:
        while not (found := client.get(f"/deployments/name/{job}/feedmill")).is_success:
            time.sleep(0.2)
        request = {"parameters": {"config": config}}
        run = client.post(f"/deployments/{found.json()['id']}/create_flow_run", json=request).raise_for_status().json()
        while run["state_type"] in ("SCHEDULED", "PENDING", "RUNNING"):
            time.sleep(0.2)
            run = client.get(f"/flow_runs/{run['id']}").json()
    sys.exit(None if run["state_type"] == "COMPLETED" else run["state"]["message"])


def copy(source: str, target: str) -> None:
    import fsspec

    files, path = fsspec.url_to_fs(source)
    files.makedirs(target, exist_ok=True)
    contents = files.cat(files.find(path)).values()
    files.pipe({f"{target}/{number}": data for number, data in enumerate(contents)})


if __name__ == "__main__":
    {"python": python, "served": served, "copy": copy}[sys.argv[1]](*sys.argv[2:])
