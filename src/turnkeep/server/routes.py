"""Every route. A handler's signature and docstring are also its OpenAPI description."""

import re
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from starlette.responses import Response

from turnkeep.server import ag_ui, plain, vercel
from turnkeep.util.jsonio import Json


class Route(NamedTuple):
    method: str
    path: str
    handler: Callable[..., Awaitable[Response]]
    """It takes the client, and perhaps a `body` of the annotated type and a `stream`."""
    status: int = 200
    query: tuple[str, ...] = ()

    @property
    def body(self) -> Any:
        return self.handler.__annotations__.get("body")

    @property
    def streams(self) -> bool:
        return "stream" in self.handler.__annotations__


ROUTES = [
    Route("POST", "/vercel", vercel.send),
    Route("GET", "/vercel/{id}/stream", vercel.rejoin),
    Route("GET", "/vercel/{id}/messages", vercel.messages),
    Route("POST", "/ag-ui", ag_ui.run),
    Route("POST", "/sessions/{id}/turns", plain.submit, 202),
    Route("GET", "/sessions/{id}/events", plain.events, query=("request_id",)),
    Route("GET", "/sessions", plain.sessions, query=("query", "status", "limit", "after")),
    Route("GET", "/sessions/{id}", plain.show),
    Route("DELETE", "/sessions/{id}", plain.delete, 204),
    Route("POST", "/sessions/{id}/cancel", plain.cancel),
    Route("POST", "/sessions/{id}/steer", plain.steer),
    Route("POST", "/sessions/{id}/calls/{call_id:path}", plain.answer),
]


class Error(msgspec.Struct):
    category: str
    message: str
    retryable: bool
    status: int | None
    provider_request_id: str | None


class Failure(msgspec.Struct):
    error: Error


def openapi(title: str) -> Json:
    shapes = [Failure, *(route.body for route in ROUTES if route.body)]
    references, schemas = msgspec.json.schema_components(
        shapes, ref_template="#/components/schemas/{name}"
    )
    content = {
        shape: {"application/json": {"schema": reference}}
        for shape, reference in zip(shapes, references, strict=True)
    }
    paths: Json = {
        path: {"get": {"summary": summary, "responses": {"200": {"description": "Success."}}}}
        for path, summary in [("/health", "Whether it can serve."), ("/metrics", "For Prometheus.")]
    }
    for route in ROUTES:
        path = route.path.replace(":path", "")
        places = dict.fromkeys(re.findall(r"{(\w+)}", path), "path")
        places |= dict.fromkeys(route.query, "query")
        kind = "text/event-stream" if route.streams else "application/json"
        success: Json = {} if route.status == 204 else {"content": {kind: {}}}
        body = route.body and {"requestBody": {"required": True, "content": content[route.body]}}
        paths.setdefault(path, {})[route.method.lower()] = {
            "operationId": route.handler.__name__,
            "summary": route.handler.__doc__,
            "parameters": [
                {"name": name, "in": at, "required": at == "path", "schema": {"type": "string"}}
                for name, at in places.items()
            ],
            "responses": {
                str(route.status): {"description": "Success.", **success},
                "default": {"description": "An error.", "content": content[Failure]},
            },
            **(body or {}),
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": title, "version": version("turnkeep")},
        "paths": paths,
        "components": {"schemas": schemas},
    }
