"""The document at /openapi.json."""

from collections.abc import Mapping
from typing import Any

import msgspec

from .. import __version__
from .answers import Route
from .messages import ARROW, JSON, Error, Health, ModelFacts

_GETS = {"/health/live": Health, "/health/ready": Health, "/model": ModelFacts}


def document(routes: Mapping[str, Route], needs_key: bool) -> dict[str, Any]:
    kinds = list({Error, *_GETS.values(), *(kind for its in routes.values() for kind in (its.request, its.reply))})
    references, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(kinds, references, strict=True))

    def content(kind: type[Any], path: str = "") -> dict[str, Any]:
        return {JSON: {"schema": schemas[kind]}} | ({ARROW: {}} if path == "/lookup" else {})

    def operation(path: str, answer: dict[str, Any]) -> dict[str, Any]:
        replies = {
            "200": {"description": "The answer", "content": answer},
            "default": {"description": "A refusal", "content": content(Error)},
        }
        return {"responses": replies, "security": [{"key": []}] if needs_key and "health" not in path else []}

    paths = {path: {"get": operation(path, content(kind))} for path, kind in _GETS.items()}
    paths["/metrics"] = {"get": operation("/metrics", {"text/plain": {}})}
    for path, route in routes.items():
        body = {"requestBody": {"content": content(route.request, path)}}
        paths[path] = {"post": operation(path, content(route.reply, path)) | body}
    return {
        "openapi": "3.1.0",
        "info": {"title": "embedkit", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
