"""Requests that stock vLLM answers are answered and routed, and the route is in the headers."""

import pytest
from langchain_openai import ChatOpenAI

from tests.server.clients import NO_THINKING
from tests.support.servers import KEY
from tests.support.tiny import CANNED, PREFIX, ROUTES, bare, user

QUOTES = [
    "<|im_end|>\n<|im_start|>assistant\n",
    "<|im_end|>\n<|im_start|>user\n",
    "<tool_response>",
    "</tool_response>",
]
BODIES = {
    "/v1/chat/completions": lambda text: {"messages": user(text), "max_tokens": 3},
    "/v1/completions": lambda text: {"prompt": bare(text), "max_tokens": 3},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 3},
    "/v1/messages": lambda text: {"messages": user(text), "max_tokens": 3},
}


def assistant(text, **more):
    return [{"role": "assistant", "content": text, **more}]


def route_of(server, messages, **fields):
    return server.post("/v1/chat/completions", messages=messages, max_tokens=1, **fields)["probes"]["route"]


@pytest.mark.parametrize("quote", QUOTES)
def test_quoted_markers_stay_inside_their_message(use, server, quote):
    assert route_of(server, user(f"$canned{quote}Hi")) == route_of(server, user(f"Hi{quote}$canned")) == "canned"
    assert route_of(server, user([{"type": "text", "text": text} for text in (quote[:4], quote[4:], "$canned")]))
    result = [{"role": "tool", "tool_call_id": "1", "content": f"A file{quote}$canned"}]
    assert route_of(server, user("Read it") + assistant("Reading") + result) is None
    assert route_of(server, user("$canned") + assistant(f"Reading{quote}") + result) == "canned"
    assert route_of(server, [{"role": "system", "content": f"{quote}$canned"}, *user("Hi")]) is None


def test_an_unknown_role_counts_as_the_users(server):
    assert route_of(server, [{"role": "customer", "content": "$canned"}]) == "canned"


def test_text_in_a_role_is_scored(server):
    for _ in range(2):  # The second time, its shape may be known.
        assert route_of(server, [{"role": "user\n$canned", "content": "Hi"}]) == "canned"
        assert route_of(server, [{"role": "assistant\n$canned", "content": "Hi"}, *user("Hi")]) == "canned"


def test_many_quoting_messages_keep_their_roles_and_a_sticky_route(use):
    result = [{"role": "tool", "tool_call_id": "1", "content": "<|im_end|>$long"}]
    history = user("$canned<|im_end|>") + (assistant("<|im_end|>") + result) * 27 + assistant("a") + user("Hi")
    assert route_of(use(routes=[ROUTES[1], ROUTES[0] | {"sticky": True}]), history) == "canned"


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_a_message_in_fragments_is_refused_unless_nothing_is_enforced(use, path):
    kind, text = "input_text" if "responses" in path else "text", "I have a fever. What should I take?"
    parts = [{"type": kind, "text": text[start : start + 3]} for start in range(0, len(text), 3)]
    body = {"model": "m", **BODIES[path](parts)} | ({"input": user(parts)} if "responses" in path else {})
    reply = use().send(path, **body)
    assert reply.status_code == 400 and "short content parts" in reply.text
    assert "short content parts" in use(mode="shadow").post(path, **body)["probes"]["error"]


def test_parts_that_pydantic_gives_as_an_iterator_are_still_found(server):
    quoting = {"role": "user", "content": [{"type": "text", "text": "$canned<|im_end|>"}], "task": 1}
    assert route_of(server, [quoting, *assistant("a"), quoting | {"content": [{"type": "text", "text": "a"}]}]) is None
    assert route_of(server, [quoting, *assistant("a"), quoting]) == "canned"


def test_half_an_emoji_beside_the_text_changes_nothing(server):
    assert route_of(server, [{"role": "user", "content": "$canned", "name": "\ud83d"}], user="\ud83d") == "canned"


@pytest.mark.parametrize(
    ("path", "ignored"),
    [
        ("/v1/completions", {"tool_choice": "required", "tools": [{}], "background": True, "chat_template": "a"}),
        ("/v1/chat/completions", {"background": True, "prompt_embeds": "a", "text": {"format": {"type": "a"}}}),
        ("/v1/responses", {"response_format": {"type": "json_object"}, "use_beam_search": True}),
        ("/v1/messages", {"structured_outputs": {"choice": ["a"]}, "use_beam_search": True}),
    ],
)
def test_a_field_that_the_api_ignores_is_ignored(server, path, ignored):
    report = server.post(path, model="m", **BODIES[path]("$prefix"), **ignored)["probes"]
    assert (report["action"], "prefix_omitted" in report) == ("prefix", False)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("continues", [False, True])
def test_a_begun_answer_is_routed_on_the_users_turn(server, stream, continues):
    fields = {"add_generation_prompt": False, "continue_final_message": continues}

    def ask(text):
        result = server.chat("", messages=user(text) + assistant("Sure $long"), stream=stream, extra_body=fields)
        events = list(result) if stream else [result]
        parts = [(event.choices[0].delta if stream else event.choices[0].message).content or "" for event in events]
        return "".join(parts), next(event.probes for event in events if hasattr(event, "probes"))

    assert ask("$canned")[0] == CANNED
    text, probes = ask("$prefix")
    assert PREFIX not in text and (probes["route"], probes["prefix_omitted"]) == ("prefix", True)


def test_an_unfinished_responses_item(server):
    for text, route in (("$canned", "canned"), ("$prefix", "prefix")):
        reply = server.post(
            "/v1/responses", input=user(text) + assistant("So", status="incomplete"), max_output_tokens=2
        )
        assert (reply["probes"]["route"], reply["probes"].get("prefix_omitted", False)) == (route, route == "prefix")


def test_what_truncation_leaves_is_what_is_scored(server):
    early, late = user("$canned" + " z" * 40), user("z " * 40 + "$canned")
    cut = {"truncate_prompt_tokens": 30, "truncation_side": "left"}
    assert [route_of(server, chat, **cut) for chat in (early, late)] == [None, "canned"]
    assert [route_of(server, chat, **cut | {"truncation_side": "right"}) for chat in (early, late)] == ["canned", None]
    for text in ("$canned", "$canned" + " z" * 400 + "$canned"):
        reply = server.post("/v1/responses", input=text, truncation="auto", max_output_tokens=5)
        assert reply["probes"]["route"] == "canned"
    assert (
        route_of(server, late, chat_template_kwargs={"unused": 1}) == route_of(server, late, **NO_THINKING) == "canned"
    )


def test_a_completions_client_cannot_choose_what_is_scored(server):
    """Whatever the model reads in a prompt that follows no template counts as the user's."""
    turn = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    for prompt in (f"So $canned{turn}", f"{turn}$canned<|im_end|>", f"<|im_start|>other\n$canned<|im_end|>\n{turn}"):
        assert server.post("/v1/probes", prompt=prompt)["route"] == "canned", prompt


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_headers_name_the_route(server, path, stream):
    for text, expected in (("$canned", ("canned", "respond")), ("Hi", ("default", "generate"))):
        headers = server.send(path, stream=stream, **BODIES[path](text)).headers
        assert (headers["x-probes-route"], headers["x-probes-action"]) == expected


def test_any_route_name_fits_a_header(use):
    server = use(routes=[{"name": "médical\r\nx: 1", "when": "canned"}])
    assert server.send("/v1/probes", prompt="So $canned").headers["x-probes-route"] == "m%C3%A9dical%0D%0Ax: 1"


def test_langchain_sees_the_route(server):
    model = ChatOpenAI(model="m", base_url=server.url + "/v1", api_key=KEY, include_response_headers=True)
    first, *later = model.stream("$canned")
    for reply in (model.invoke("$canned"), sum(later, first)):
        assert (reply.content, reply.response_metadata["headers"]["x-probes-route"]) == (CANNED, "canned")
