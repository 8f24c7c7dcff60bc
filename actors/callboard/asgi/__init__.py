"""OpenAI's HTTP API over a runtime, as an ASGI app for trio and asyncio. It needs `[serve]`."""

from callboard.asgi.app import create_app

__all__ = ["create_app"]
