"""The policy file's schema."""

from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from ..core.provenance import DEFAULT_CANARY_TOLERANCE
from .actions import Action, Generate, Handoff, Prefix, Respond, Suffix
from .predicates import Predicate, parse_predicate
from .router import Route, require_unique

MAX_ENTRIES, MAX_TENANTS = 1024, 10_000
Mode = Literal["enforce", "shadow"]
Exposure = Literal["scores", "route", "none"]


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    text.encode()  # A lone surrogate could reach no client.
    return text


Text = Annotated[str, Field(max_length=65536), AfterValidator(_not_blank)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            raise ValueError(f"expected keys and values, such as `{next(iter(cls.model_fields))}: ...`")
        for key, value in data.items():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'{suggestion(str(key), list(cls.model_fields))}")
            if value is None:  # As in a file that was cut off. Read as "none", it would switch a guard off.
                raise ValueError(f"'{key}' must not be empty: give it a value, or leave the key out")
        return data


class Entry(_Section):
    name: Annotated[Text, Field(max_length=200)]
    when: Text
    mode: Mode = "enforce"

    @field_validator("when")
    @classmethod
    def _parses(cls, text: str) -> str:
        return str(parse_predicate(text))

    @cached_property
    def predicate(self) -> Predicate:
        return parse_predicate(self.when)

    @property
    def acts(self) -> bool:
        """Whether it changes an answer when it is enforced."""
        return True


class HandoffEntry(_Section):
    url: Text
    model: Text | None = None
    api_key_env: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")] | None = None
    timeout: Annotated[float, Field(gt=0)] = 600.0
    on_failure: Literal["error", "local"] = "error"
    same_tokenizer: bool = False

    @field_validator("url")
    @classmethod
    def _is_an_address(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be an address such as http://host:8000/v1")
        if parts.username or parts.password or parts.query or parts.fragment:
            raise ValueError("must hold no credentials or query; name a key with api_key_env")
        return url.rstrip("/")


class RouteEntry(Entry):
    respond: Text | None = None
    prefix: Text | None = None
    suffix: Text | None = None
    handoff: HandoffEntry | None = None
    sticky: bool = False

    @model_validator(mode="after")
    def _is_one_route(self) -> Self:
        given = [key for key in ("respond", "handoff", "prefix", "suffix") if getattr(self, key)]
        if len(given) > 1 and given != ["prefix", "suffix"]:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        Route(self.name, self.predicate)
        return self

    @cached_property
    def action(self) -> Action:
        if to := self.handoff:
            return Handoff(to.url, to.model, to.api_key_env, to.timeout, to.on_failure == "local", to.same_tokenizer)
        if self.respond:
            return Respond(self.respond)
        if self.prefix:
            return Prefix(self.prefix, self.suffix or "")
        return Suffix(self.suffix) if self.suffix else Generate()

    @property
    def acts(self) -> bool:
        return self.action != Generate()


class SteerEntry(Entry):
    vectors: Text
    strength: float = 1.0
    transform: Literal["additive", "projection"] = "additive"
    preserve_norm: bool = False


class MonitorEntry(Entry):
    stop: Text | None = None
    holdback: Annotated[int, Field(ge=0, le=4096)] = 0

    @property
    def acts(self) -> bool:
        return self.stop is not None


class Tenants(_Section):
    header: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")] | None = None
    policies: Annotated[dict[Annotated[Text, Field(max_length=200)], Text], Field(max_length=MAX_TENANTS)]


class PolicyFile(_Section):
    probes: Text
    mode: Mode = "enforce"
    expose: Exposure = "route"
    expose_metrics: Exposure | None = None  # None follows `expose`, since /metrics asks for no key.
    routes: Annotated[list[RouteEntry], Field(max_length=MAX_ENTRIES)] = []
    steer: Annotated[list[SteerEntry], Field(max_length=64)] = []
    monitors: Annotated[list[MonitorEntry], Field(max_length=MAX_ENTRIES)] = []
    offset: dict[str, float] = {}
    adapters: dict[str, Text] = {}
    media: Literal["score_text", "refuse"] = "score_text"
    tenants: Tenants | None = None
    allow_model_mismatch: bool = False
    canary_tolerance: Annotated[float, Field(gt=0)] = DEFAULT_CANARY_TOLERANCE

    @field_validator("routes", "steer", "monitors")
    @classmethod
    def _unique(cls, entries: list[Entry]) -> list[Entry]:
        require_unique([entry.name for entry in entries], "entry")
        return entries

    def enforces(self, entry: Entry) -> bool:
        """The policy's own `mode: shadow` overrides every entry, so that one edit stops all enforcement."""
        return self.mode == entry.mode == "enforce"

    def acts_on(self, entry: Entry) -> bool:
        """A route that only reports still hides the routes below it."""
        return self.enforces(entry) and (entry.acts or isinstance(entry, RouteEntry) and self.changes_answers)

    @cached_property
    def changes_answers(self) -> bool:
        """Otherwise nothing is refused or failed on the policy's account."""
        return self.refuses_media or any(self.enforces(entry) and entry.acts for entry in self.entries)

    @property
    def metrics_exposure(self) -> Exposure:
        return self.expose_metrics or self.expose

    @property
    def refuses_media(self) -> bool:
        return self.media == "refuse" and self.mode == "enforce"

    def edited(self, **changes: object) -> "PolicyFile":
        return PolicyFile.model_validate(self.model_dump(exclude_unset=True) | changes)

    @property
    def sections(self) -> dict[str, Sequence[Entry]]:
        return {"routes": self.routes, "steer": self.steer, "monitors": self.monitors}

    @property
    def entries(self) -> list[Entry]:
        return [*self.routes, *self.steer, *self.monitors]

    @property
    def named_entries(self) -> dict[tuple[str, str], Entry]:
        """By section and name."""
        return {(section, entry.name): entry for section, entries in self.sections.items() for entry in entries}

    @cached_property
    def is_shadow(self) -> bool:
        """Whether nothing is enforced."""
        return self.mode == "shadow" or bool(self.entries) and not any(map(self.enforces, self.entries))


def suggestion(word: str, known: list[str]) -> str:
    close = get_close_matches(word, known, 1)
    return f"; did you mean '{close[0]}'?" if close else f"; known: {', '.join(known[:20])}"
