"""Bytes that a browser must save and never render."""

from collections.abc import Iterator
from itertools import chain
from urllib.parse import quote

from fastapi.responses import StreamingResponse


def attachment(chunks: Iterator[bytes], name: str = "") -> StreamingResponse:
    """The first chunk is read here, so that what fails at once is a proper error."""
    named = f"; filename*=UTF-8''{quote(name, safe='', errors='replace')}" if name else ""
    headers = {
        "Content-Disposition": f"attachment{named}",
        "X-Content-Type-Options": "nosniff",
        "Content-Security-Policy": "default-src 'none'; sandbox",
    }
    return StreamingResponse(
        chain([next(chunks)], chunks), 200, headers, "application/octet-stream"
    )
