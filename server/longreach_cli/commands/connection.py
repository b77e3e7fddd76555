"""The flags that point `ask` and `eval` at a server."""

from dataclasses import dataclass, field
from typing import Annotated

import typer

from longreach_cli.http_client import Api, ApiClient


@dataclass(frozen=True)
class Connection:
    url: Annotated[str, typer.Option(envvar="LONGREACH_URL", help="Any OpenAI-style server.")] = (
        "http://127.0.0.1:8000/v1"
    )
    api_key: Annotated[str | None, typer.Option(envvar="LONGREACH_API_KEY", help="If it needs one.")] = field(
        default=None, repr=False
    )
    model: Annotated[
        str | None, typer.Option(help="The model's name there.", show_default="its only one")
    ] = None

    def connect(self, api: Api) -> ApiClient:
        return ApiClient(self.url, self.api_key, self.model, api)
