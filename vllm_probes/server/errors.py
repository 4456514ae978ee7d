"""Errors in a shape that both the OpenAI and the Anthropic clients read."""

from starlette.responses import JSONResponse

_KINDS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def error_of(message: str, status: int) -> dict[str, object]:
    return {"type": _KINDS.get(status, "api_error"), "message": message, "param": None, "code": status}


def error_response(message: str, status: int = 400) -> JSONResponse:
    return JSONResponse({"type": "error", "error": error_of(message, status)}, status)
