"""The CronJob's command: run a copy of the suspended RayJob, and end as the copy ends.

Every copy has one name, so the API server itself refuses a second, however the command was started.
"""

import os
import sys
import time
from http import HTTPStatus
from pathlib import Path
from typing import Any

import requests

TEMPLATE, RUN = "shardquant-template", "shardquant-run"
ENDED = ("Complete", "Failed", "ValidationFailed")
POLL_SECONDS = 2
# The API server answers 500 while etcd changes its leader. A POST may be repeated too, since the name is fixed.
RETRY = requests.adapters.Retry(
    8, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504), allowed_methods=None, raise_on_status=False
)


def call(method: str, name: str = "", body: Any = None, harmless: tuple[int, ...] = ()) -> Any:
    """The API server's answer about a RayJob, or None if it refuses with a `harmless` status."""
    account = Path(sys.argv[1])
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    url = f"{server}/apis/ray.io/v1/namespaces/{(account / 'namespace').read_text()}/rayjobs/{name}".rstrip("/")
    headers = {"Authorization": f"Bearer {(account / 'token').read_text()}"}  # read each time, as it is rotated
    with requests.Session() as session:
        session.mount(server, requests.adapters.HTTPAdapter(max_retries=RETRY))
        answer = session.request(method, url, json=body, headers=headers, verify=str(account / "ca.crt"), timeout=60)
    if answer.status_code in harmless:
        return None
    if not answer.ok:
        sys.exit(f"The API server refused {method} {url}: {answer.text}")
    return answer.json()


def has_ended(run: Any) -> bool:
    return run.get("status", {}).get("jobDeploymentStatus") in ENDED


def remove_ended_run() -> None:
    """In the foreground, or KubeRay would mistake the old submitter, which has the same name, for the new one."""
    gone = (HTTPStatus.NOT_FOUND,)
    while (run := call("GET", RUN, harmless=gone)) and has_ended(run):
        options = {"propagationPolicy": "Foreground", "preconditions": {"uid": run["metadata"]["uid"]}}
        call("DELETE", RUN, options, harmless=(*gone, HTTPStatus.CONFLICT))
        time.sleep(POLL_SECONDS)


def main() -> None:
    template = call("GET", TEMPLATE)
    remove_ended_run()
    copy = {
        "apiVersion": template["apiVersion"],
        "kind": template["kind"],
        "metadata": {"name": RUN},
        "spec": template["spec"] | {"suspend": False},
    }
    created = call("POST", body=copy, harmless=(HTTPStatus.CONFLICT,))
    print(f"Started {RUN}" if created else f"{RUN} has not ended; following it, and starting no other", flush=True)
    while not has_ended(run := call("GET", RUN)):
        time.sleep(POLL_SECONDS)
    status = run["status"]
    print(f"{status['jobDeploymentStatus']}: {status.get('message', '')}")
    sys.exit(0 if status.get("jobStatus") == "SUCCEEDED" else 1)


if __name__ == "__main__":
    main()
