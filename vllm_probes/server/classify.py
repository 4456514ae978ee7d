"""POST /v1/probes: the decision alone, from a prefill and no generation."""

from typing import Annotated

from fastapi import APIRouter, Body, Request
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from ..request.call import CALL
from .dialects import CLASSIFY_PATH, dialect_of
from .errors import error_response
from .reporter import Reporter

router = APIRouter()
# The fields that shape the prompt. A gateway may forward a whole request, and the rest is ignored.
_PROMPT_FIELDS = {
    "model",
    "messages",
    "prompt",
    "tools",
    "documents",
    "chat_template_kwargs",
    "reasoning_effort",
    "add_special_tokens",
    "add_generation_prompt",
    "continue_final_message",
    "truncate_prompt_tokens",
    "truncation_side",
    "cache_salt",
    "priority",
}


@router.post(CLASSIFY_PATH)
async def classify(body: Annotated[dict[str, object], Body()], raw_request: Request) -> JSONResponse:
    call, state = CALL.get(), raw_request.app.state
    assert call is not None
    if call.policy.file.expose == "none":
        return error_response("The policy says `expose: none`, so clients may not see decisions.", 403)
    if ("messages" in body) == ("prompt" in body):
        return error_response("Give either `messages` or `prompt`.")
    fields = {name: value for name, value in body.items() if name in _PROMPT_FIELDS} | {
        "max_tokens": 1,
        "temperature": 0,
    }
    try:
        if "messages" in body:
            chat = ChatCompletionRequest.model_validate(fields | {"tool_choice": "none"})
            result = await state.openai_serving_chat.create_chat_completion(chat, raw_request)
        else:
            result = await state.openai_serving_completion.create_completion(
                CompletionRequest.model_validate(fields), raw_request
            )
    except ValidationError as error:
        first = error.errors()[0]
        return error_response(f"{first['loc'][0] if first['loc'] else 'body'}: {first['msg']}")
    if failure := getattr(result, "error", None):
        return JSONResponse(result.model_dump(), failure.code)
    reporter = Reporter(call, dialect_of(CLASSIFY_PATH, body))
    reports = list(map(reporter.report, reporter.requests))
    return JSONResponse(reports if len(reports) > 1 else reports[0])
