"""Puts the routes and their guards together."""

from collections.abc import Callable, Collection
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import callboard
from callboard.asgi.chat import ChatCall
from callboard.asgi.completions import CompletionCall
from callboard.asgi.exchange import Endpoint, Handler
from callboard.asgi.failures import failure_of
from callboard.asgi.gate import BrowserGate, Keys
from callboard.asgi.lingering import Lingering
from callboard.asgi.metrics import Metrics
from callboard.asgi.responses import ResponseCall
from callboard.asgi.routes import Routes, SaltFunction
from callboard.wire import MAX_REQUEST_BYTES


def create_app(
    runtime: callboard.Runtime,
    *,
    model_name: str | None = None,
    api_keys: Collection[str] = (),
    admin_key: str | None = None,
    cache_salt: SaltFunction | None = None,
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
    max_body_bytes: int = MAX_REQUEST_BYTES,
) -> Starlette:
    """An app to serve or to mount, on the event loop of `runtime`. It needs no lifespan.

    Each of `api_keys` has a prefix cache of its own. A host that knows its callers in another way
    passes `cache_salt`, a function (async or not) from a Starlette request to a caller's name. The
    routes under /admin exist only with an `admin_key`.

    Without API keys, a request must name the server by an address, as localhost or as one of
    `allowed_hosts`. A web page gets in only from the same origin, or from one of `allowed_origins`.
    """
    api_keys, hosts, origins = map(_listed, (api_keys, allowed_hosts, allowed_origins))
    keys, metrics = Keys(api_keys, admin_key), Metrics(runtime)
    routes = Routes(runtime, model_name or runtime.model.info.name, cache_salt, metrics)

    def route(
        method: str, path: str, handler: Handler, identify: Callable[[Request], str] = keys.identify
    ) -> Route:
        count = partial(metrics.count_response, path)
        return Route(path, Endpoint(handler, identify, max_body_bytes, count), methods=[method])

    table = [
        route("POST", "/v1/chat/completions", partial(routes.generate, ChatCall)),
        route("POST", "/v1/completions", partial(routes.generate, CompletionCall)),
        route("POST", "/v1/responses", partial(routes.generate, ResponseCall)),
        route("GET", "/v1/models", routes.list_models),
        route("GET", "/v1/models/{name:path}", routes.show_model),
        route("POST", "/tokenize", routes.tokenize),
        route("POST", "/detokenize", routes.detokenize),
        route("GET", "/metrics", routes.show_metrics),
        route("GET", "/health", routes.health, lambda anyone: ""),
    ]
    if admin_key is not None:
        table += [
            route("POST", "/admin/pause", routes.pause, keys.identify_admin),
            route("POST", "/admin/resume", routes.resume, keys.identify_admin),
            route("POST", "/admin/reset", routes.reset, keys.identify_admin),
        ]
    middleware = [
        Middleware(Lingering),
        # A page has no key, so with keys the server may go by any name.
        Middleware(BrowserGate, None if api_keys and not hosts else hosts, origins),
    ]
    if origins:
        middleware.append(
            Middleware(CORSMiddleware, origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        )
    return Starlette(
        routes=table,
        middleware=middleware,
        exception_handlers={HTTPException: _answer_error, Exception: _answer_error},
    )


def _listed(values: Collection[str]) -> list[str]:
    """A lone string is one value. Taken as a collection, each letter of a key would be a key."""
    return [values] if isinstance(values, str) else list(values)


async def _answer_error(request: Request, error: Exception) -> Response:
    return failure_of(error).response()
