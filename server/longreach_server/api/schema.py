"""The building blocks of request bodies."""

import json
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from longreach_engine import RequestError
from longreach_server.api.errors import UnknownModelError
from longreach_server.api.json_size import MAX_VALUES
from longreach_server.service import Service

MAX_DEPTH = 64

Json = dict[str, Any]


def check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"Character {error.start} is half of a surrogate pair, not valid Unicode") from None
    return text


def check_json(value: Any) -> Any:
    """Check the size, depth and strings of a part of the body that may have any structure."""
    level, count = [value], 0
    for _ in range(MAX_DEPTH):
        containers = [
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        ]
        if (count := count + sum(map(len, containers))) > MAX_VALUES:
            raise ValueError(f"Input has more than the limit of {MAX_VALUES:,} values")
        if not (level := [item for container in containers for item in container]):
            check_unicode(json.dumps(value, ensure_ascii=False, allow_nan=False))
            return value
    raise ValueError(f"Input is nested deeper than the limit of {MAX_DEPTH}")


def at_most(entries: int) -> BeforeValidator:
    """Bound a dictionary's size early. pydantic checks `max_length` only after validating every entry."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > entries:
            raise ValueError(f"Input has more than the limit of {entries} entries")
        return value

    return BeforeValidator(check)


Text = Annotated[str, AfterValidator(check_unicode)]
JsonObject = Annotated[Json, AfterValidator(check_json)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]


def list_or_scalar_tag(value: Any) -> str:
    """Pick a union's branch by the value's type, so that an error describes only that branch."""
    return "as list" if isinstance(value, list) else "as one"


class Schema(BaseModel):
    """Types are exact, null means the default, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class Body(Schema):
    model_config = ConfigDict(extra="allow")

    # Other servers' fields that are not implemented here, each with the values at which it does nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}
    has_token_ids: ClassVar[bool] = False  # if so, they do not count against the limit on JSON values

    model: str | None = None

    def check(self, service: Service) -> None:
        if self.model not in (None, *service.model_names):
            raise UnknownModelError(self.model or "", service.model_names)
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported and value not in self.unsupported[name]:
                raise RequestError(f"{name} is not supported with this value. Leave it out.", name)
