import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.server import start_server

import streamhash as sh
from streamhash.server import schemas

FIRST_ID = 2**60


def test_vector_search_matches_the_library(shop_client, shop_index, vectors):
    request = {"k": 5, "recall": 1, "where": "price < 50", "columns": ["price", "added"]}

    response = shop_client.post("/api/search", json={"vector": vectors[60].tolist(), **request}).json()

    expected = shop_index.search(vectors[60], **request)
    assert list(response) == ["ids", "distances", "columns"]
    assert response["ids"] == [str(row_id) for row_id in expected.ids[0]]
    assert response["distances"] == expected.distances[0].tolist()
    assert response["columns"] == {
        "price": expected.columns["price"][0].tolist(),
        "added": expected.columns["added"][0].astype(str).tolist(),
    }


@pytest.mark.parametrize("row_id", [FIRST_ID + 1, str(FIRST_ID + 1)])
def test_large_id_is_accepted_as_a_number_or_a_string(shop_client, row_id):
    response = shop_client.post("/api/search", json={"id": row_id, "k": 1})
    assert response.json()["ids"] == [str(FIRST_ID + 1)]


def test_concurrent_requests_each_get_their_own_result_or_error(shop_client, vectors):
    def search_row(row):
        vector = [1e39] * 16 if row % 7 == 0 else vectors[row].tolist()
        return shop_client.post("/api/search", json={"vector": vector, "k": 1})

    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(search_row, range(100)))

    actual = [response.json().get("ids", response.status_code) for response in responses]
    assert actual == [400 if row % 7 == 0 else [str(FIRST_ID + row)] for row in range(100)]


@pytest.mark.parametrize(
    ("body", "status_code", "expected_message"),
    [
        (b"", 400, "JSON"),
        (b"{oops", 400, "JSON"),
        (b'{"text": "\xff"}', 400, "JSON"),
        (b'{"vector": [NaN]}', 400, "JSON"),
        (b"[" * 100_000, 422, "object"),
        ({}, 422, "Exactly one"),
        ({"id": FIRST_ID, "text": "a"}, 422, "Exactly one"),
        ({"id": FIRST_ID, "limit": 3}, 422, "limit"),
        ({"id": True}, 422, "$.id"),
        ({"id": FIRST_ID, "k": 0}, 422, "$.k"),
        ({"id": FIRST_ID, "k": schemas.MAX_K + 1}, 422, str(schemas.MAX_K)),
        ({"id": FIRST_ID, "recall": 0}, 422, "$.recall"),
        ({"id": FIRST_ID, "where": " " * (schemas.MAX_FILTER_LENGTH + 1)}, 422, "$.where"),
        ({"id": FIRST_ID, "where": "size > 1"}, 400, "size"),
        ({"id": FIRST_ID, "where": "title = '\ud83c'"}, 400, "where"),
        ({"id": FIRST_ID, "columns": ["size"]}, 400, "size"),
        ({"vector": "rows.npy"}, 422, "$.vector"),
        ({"vector": {"features": "rows.npy"}}, 422, "$.vector"),
        ({"vector": []}, 422, "$.vector"),
        ({"vector": [1, 2]}, 400, "16"),
        ({"text": "a bus"}, 400, "encoder"),
        ({"id": 7}, 404, "7"),
        ({"id": 2**70}, 404, str(2**70)),
        ({"id": "ids.txt"}, 404, "ids.txt"),
    ],
    ids=lambda value: str(value)[:40].encode("ascii", "replace").decode(),
)
def test_invalid_request_gets_a_json_error(shop_client, shop_index, body, status_code, expected_message):
    response = shop_client.post("/api/search", content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status_code
    assert expected_message in response.json()["error"]
    assert str(shop_index.path.parent) not in response.text


def test_each_request_sees_the_latest_commit(tmp_path, vectors):
    index = sh.build(tmp_path / "index", vectors[:100])
    query = {"vector": vectors[150].tolist(), "k": 1}
    with start_server(index.path) as client:
        (nearest_id,) = client.post("/api/search", json=query).json()["ids"]
        with index.writer() as writer:
            writer.add(vectors[150:151], ids=[150])
            writer.delete([nearest_id])
            writer.compact()

        assert client.post("/api/search", json=query).json()["ids"] == [150]
        assert client.post("/api/search", json={"id": nearest_id}).status_code == 404
        assert client.get("/api/info").json()["commits"] == index.info()["commits"]


def test_index_of_codes_is_searched_by_id(tmp_path):
    index = sh.create(tmp_path / "index", bits=32)
    with index.writer() as writer:
        writer.add_codes(np.array([[0, 0, 0, 0], [1, 1, 1, 0], [1, 0, 0, 0]], np.uint8))
    with start_server(index.path) as client:
        response = client.post("/api/search", json={"id": 0}).json()
    assert response == {"ids": [0, 2, 1], "distances": [0, 1, 3], "columns": {}}


def test_info_has_everything_but_the_path(shop_client, shop_index):
    assert shop_client.get("/api/info").json() | {"path": str(shop_index.path)} == shop_index.info()
    assert str(shop_index.path.parent) not in shop_client.get("/api/info").text


def test_rows_are_paged_within_the_filter(shop_client):
    page = shop_client.get("/api/rows", params={"where": "price >= 100", "offset": 98, "limit": 5}).json()
    assert (page["total"], page["columns"]["price"]) == (100, [198, 199])


def test_schema_gives_each_column_a_type_and_suggests_repeated_values(shop_client):
    assert shop_client.get("/api/schema").json()["columns"] == [
        {"name": "price", "type": "number", "values": []},
        {"name": "title", "type": "text", "values": []},
        {"name": "in stock", "type": "boolean", "values": []},
        {"name": "added", "type": "date", "values": []},
        {"name": "tags", "type": "list", "values": ["new", "sale"]},
    ]


def test_openapi_document_describes_the_search_request(shop_client):
    document = shop_client.get("/openapi.json").json()
    body = document["paths"]["/api/search"]["post"]["requestBody"]["content"]["application/json"]
    request_schema = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
    assert set(request_schema["properties"]) == {"vector", "text", "id", "k", "recall", "where", "columns"}
