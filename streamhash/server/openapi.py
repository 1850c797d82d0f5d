"""The OpenAPI description, generated from the endpoint table and the schemas."""

import re
from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from streamhash.server.schemas import ErrorResponse

_REFERENCE_TEMPLATE = "#/components/schemas/{name}"

type Content = type | str  # a type that is sent as JSON, or the media type of other content


class Endpoint(NamedTuple):
    method: str
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    response: Content
    body: Content | None = None
    query: type | None = None


def build_openapi_document(endpoints: Sequence[Endpoint]) -> dict[str, object]:
    contents = [
        content for endpoint in endpoints for content in (endpoint.response, endpoint.body, endpoint.query)
    ]
    types = [ErrorResponse, *(content for content in contents if isinstance(content, type))]
    references, components = msgspec.json.schema_components(types, ref_template=_REFERENCE_TEMPLATE)
    schemas = dict(zip(types, references, strict=True))

    def describe_content(content: Content) -> dict[str, object]:
        return (
            {content: {}} if isinstance(content, str) else {"application/json": {"schema": schemas[content]}}
        )

    paths: dict[str, dict[str, object]] = {}
    for endpoint in endpoints:
        operation: dict[str, object] = {
            "operationId": endpoint.handler.__name__,
            "summary": endpoint.handler.__doc__,
            "parameters": _describe_parameters(endpoint, components),
            "responses": {
                "200": {"description": "Success", "content": describe_content(endpoint.response)},
                "default": {"description": "Error", "content": describe_content(ErrorResponse)},
            },
        }
        if endpoint.body is not None:
            operation["requestBody"] = {"required": True, "content": describe_content(endpoint.body)}
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "streamhash", "version": version("streamhash")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"token": []}],
    }


def _describe_parameters(endpoint: Endpoint, components: dict[str, Any]) -> list[dict[str, object]]:
    parameters: list[dict[str, object]] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", endpoint.path)
    ]
    if endpoint.query is not None:
        query = components[endpoint.query.__name__]
        parameters += [
            {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
            for name, schema in query["properties"].items()
        ]
    return parameters
