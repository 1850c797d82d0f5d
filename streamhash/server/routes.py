"""The handlers of the HTTP API. Library calls run on thread pools, never on the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import cast

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from streamhash.api.index import Index
from streamhash.io.serialization import JsonValue
from streamhash.runtime.threads import get_core_count
from streamhash.server import schemas
from streamhash.server.columns import convert_columns, describe_columns, list_default_columns, resolve_row_id
from streamhash.server.deduplication import DeduplicationService
from streamhash.server.messages import (
    convert_for_client,
    convert_ids_for_client,
    create_json_response,
    decode_json,
    decode_query_string,
    read_body,
)
from streamhash.server.photos import EncoderService, PhotoOptions, ThumbnailService
from streamhash.server.search import Query, SearchService

_QUERY_THREAD_COUNT = 8  # so that a few slow queries do not block the others


class Handlers:
    """The state of one server. The first line of each handler's docstring is its OpenAPI summary."""

    def __init__(self, index: Index, photo_options: PhotoOptions, search_thread_count: int | None) -> None:
        self._index = index
        self._query_pool = ThreadPoolExecutor(_QUERY_THREAD_COUNT, "query")
        self._image_pool = ThreadPoolExecutor(get_core_count(), "image")
        self._encoder_pool = ThreadPoolExecutor(1, "encoder")
        self._searches = SearchService(index, self._query_pool, search_thread_count)
        self._thumbnails = ThumbnailService(index, photo_options)
        self._encoders = EncoderService(index, photo_options, self._encoder_pool)
        self._deduplication = DeduplicationService(index)
        self._encoders.preload_text_encoder()

    def close(self) -> None:
        self._deduplication.close()
        for pool in (self._query_pool, self._image_pool, self._encoder_pool):
            pool.shutdown(wait=False, cancel_futures=True)

    async def search(self, request: Request) -> Response:
        """Find the nearest rows to a vector, a text or a stored row."""
        search = decode_json(await read_body(request, schemas.MAX_JSON_BYTES), schemas.SearchRequest)
        query: Query
        match search.vector, search.text, search.id:
            case list() | dict() as vector, None, None:
                query = vector
            case None, str() as text, None:
                query = await self._encoders.encode_text(text)
            case None, None, int() | str() as row_id:
                query = row_id
            case _:
                raise HTTPException(422, "Exactly one of `vector`, `text` and `id` is required.")
        return create_json_response(await self._searches.search(query, search))

    async def embed_image(self, request: Request) -> Response:
        """Encode the image in the request body as a query vector."""
        vector = await self._encoders.encode_upload(partial(read_body, request, schemas.MAX_IMAGE_BYTES))
        return create_json_response(schemas.EmbedResponse(vector))

    async def get_info(self, _: Request) -> Response:
        """Return the result of `Index.info()` without file paths."""

        def read_info() -> dict[str, object]:
            return {name: value for name, value in self._index.refresh().info().items() if name != "path"}

        return await self._respond_from_pool(read_info)

    async def get_schema(self, _: Request) -> Response:
        """Describe the columns and the supported kinds of query."""

        def read_schema() -> schemas.SchemaResponse:
            index = self._index.refresh()
            return schemas.SchemaResponse(
                name=index.path.name,
                rows=len(index),
                columns=describe_columns(index),
                has_photos=self._thumbnails.has_photos,
                supports_text=self._encoders.supports_text,
                supports_images=self._encoders.supports_images,
            )

        return await self._respond_from_pool(read_schema)

    async def list_rows(self, request: Request) -> Response:
        """Return a page of rows in insertion order."""
        parameters = decode_query_string(request, schemas.RowsParameters)

        def read_rows() -> schemas.RowsResponse:
            index = self._index.refresh()
            where = parameters.where or None
            names = list_default_columns(index)
            page = schemas.RowsResponse([], {name: [] for name in names}, index.count_rows(where))
            for batch in index.iter_rows(where, names, offset=parameters.offset, limit=parameters.limit):
                page.ids += convert_ids_for_client(batch.ids.tolist())
                for name, values in batch.columns.items():
                    page.columns[name] += cast(list[JsonValue], convert_for_client(values))
            return page

        return await self._respond_from_pool(read_rows)

    async def get_row(self, request: Request) -> Response:
        """Return the labels and columns of one row."""
        parameters = decode_query_string(request, schemas.RowParameters)

        def read_row() -> dict[str, object]:
            index = self._index.refresh()
            row_id = resolve_row_id(index, parameters.id)
            rows = index.get([row_id], columns=list_default_columns(index))
            return {
                "id": convert_for_client(row_id),
                "labels": convert_for_client(rows.labels[0]),
                "columns": convert_columns(rows.columns, 0),
            }

        return await self._respond_from_pool(read_row)

    async def get_image(self, request: Request) -> Response:
        """Return the photo of a row as a JPEG without metadata."""
        parameters = decode_query_string(request, schemas.ImageParameters)
        cached_etag = request.headers.get("if-none-match")
        etag, jpeg = await asyncio.wrap_future(
            self._image_pool.submit(self._thumbnails.load_image, parameters.id, parameters.size, cached_etag)
        )
        headers = {"ETag": etag, "Cache-Control": "private, no-cache"}
        return Response(None, 304, headers) if jpeg is None else Response(jpeg, 200, headers, "image/jpeg")

    async def start_deduplication(self, request: Request) -> Response:
        """Start computing a deduplication plan, or return the job that has the same one."""
        parameters = decode_json(await read_body(request, schemas.MAX_JSON_BYTES), schemas.DuplicatesRequest)
        return await self._respond_from_pool(
            lambda: self._deduplication.start_job(parameters).get_status(0, 0)
        )

    async def get_deduplication(self, request: Request) -> Response:
        """Return the progress of a job, or a page of its groups."""
        parameters = decode_query_string(request, schemas.JobParameters)
        job = self._deduplication.get_job(request.path_params["job"])
        return await self._respond_from_pool(partial(job.get_status, parameters.offset, parameters.limit))

    async def download_plan(self, request: Request) -> Response:
        """Return the plan of a finished job as CSV, with the given choices applied."""
        overrides = decode_json(await read_body(request, schemas.MAX_PLAN_BYTES), schemas.PlanRequest)
        plan = self._deduplication.get_job(request.path_params["job"]).plan
        if plan is None:
            raise HTTPException(409, "This deduplication job has not finished.")
        chunks = await asyncio.wrap_future(self._query_pool.submit(plan.generate_csv, overrides))
        headers = {"Content-Disposition": 'attachment; filename="deduplication-plan.csv"'}
        return StreamingResponse(chunks, headers=headers, media_type="text/csv")

    async def _respond_from_pool(self, create_content: Callable[[], object]) -> Response:
        return create_json_response(await asyncio.wrap_future(self._query_pool.submit(create_content)))
