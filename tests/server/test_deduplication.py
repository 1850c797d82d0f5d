import csv
import io
import threading
import time

import numpy as np
import pytest
from support.server import start_server

import streamhash as sh
from streamhash.runtime.progress import track_progress

COPY_IDS = ["=copy-of-0", "copy-of-1"]


@pytest.fixture
def index(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(100, 64))
    ids = [f"row-{row}" for row in range(100)] + COPY_IDS
    return sh.build(tmp_path / "index", np.vstack([vectors, vectors[:2]]), ids)


@pytest.fixture
def client(index):
    with start_server(index.path) as client:
        yield client


def wait_for_job(client, request):
    """Start a job, and return the first response that is an error or has the finished plan."""
    response = client.post("/api/duplicates", json=request)
    job_id = response.json().get("job")
    deadline = time.monotonic() + 120
    while job_id and time.monotonic() < deadline:
        response = client.get(f"/api/duplicates/{job_id}")
        if response.is_error or response.json()["state"] == "finished":
            break
        time.sleep(0.01)
    return response


def download_kept_ids(client, job_id, overrides):
    plan = client.post(f"/api/duplicates/{job_id}/plan", json=overrides).text
    return {row["id"] for row in csv.DictReader(io.StringIO(plan)) if row["keep"] == "True"}


def test_job_returns_groups_with_the_kept_row_first(client):
    status = wait_for_job(client, {}).json()
    assert (status["group_count"], status["removable_rows"]) == (2, 2)
    groups = [[member["id"] for member in group["members"]] for group in status["groups"]]
    assert sorted(groups) == [["row-0", "=copy-of-0"], ["row-1", "copy-of-1"]]


def test_plan_applies_overrides_per_group_and_escapes_formulas(client):
    status = wait_for_job(client, {}).json()
    (group,) = (group["group"] for group in status["groups"] if group["members"][0]["id"] == "row-1")

    assert download_kept_ids(client, status["job"], {}) == {"row-0", "row-1"}
    assert download_kept_ids(client, status["job"], {"keep": ["=copy-of-0"]}) == {"'=copy-of-0", "row-1"}
    assert download_kept_ids(client, status["job"], {"keep_groups": [group]}) == {
        "row-0",
        "row-1",
        "copy-of-1",
    }
    assert client.post(f"/api/duplicates/{status['job']}/plan", json={"keep": ["row-9"]}).status_code == 422


def test_job_is_reused_until_the_next_commit(client, index):
    first = wait_for_job(client, {}).json()
    assert wait_for_job(client, {}).json()["job"] == first["job"]
    with index.writer() as writer:
        writer.delete(COPY_IDS)
    assert wait_for_job(client, {}).json()["group_count"] == 0


def test_invalid_filter_fails_the_job_with_400(client):
    assert wait_for_job(client, {"where": "size > 1"}).status_code == 400


def test_running_job_reports_progress_while_search_continues(client, monkeypatch):
    is_halfway = threading.Event()
    may_finish = threading.Event()
    plan_deduplication = sh.plan_deduplication

    def plan_slowly(*arguments, **options):
        for step in track_progress(range(2), "Comparing", 2):
            if step == 1:
                is_halfway.set()
                may_finish.wait(60)
        return plan_deduplication(*arguments, **options)

    monkeypatch.setattr(sh, "plan_deduplication", plan_slowly)
    job_id = client.post("/api/duplicates", json={}).json()["job"]
    is_halfway.wait(60)
    try:
        status = client.get(f"/api/duplicates/{job_id}").json()
        assert (status["state"], status["stage"], status["progress"]) == ("running", "Comparing", 0.5)
        assert client.post(f"/api/duplicates/{job_id}/plan", json={}).status_code == 409
        assert client.post("/api/search", json={"id": "row-5", "k": 1}).json()["ids"] == ["row-5"]
    finally:
        may_finish.set()
