"""POST /v1/completions"""

from array import array
from typing import Annotated, Any, ClassVar, override

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Discriminator, Field, Tag

from longreach_engine import Logprobs
from longreach_server.api.body_route import BodyRoute
from longreach_server.api.context import Context, RequestContext
from longreach_server.api.openai.choices import Choices
from longreach_server.api.openai.choices_request import ChoicesRequest
from longreach_server.api.openai.size_limits import bound_reply, check_prompts
from longreach_server.api.schema import Json, Text, TokenIds, list_or_scalar_tag
from longreach_server.chat import events
from longreach_server.chat.grammars.lark import build_grammar
from longreach_server.chat.parsing.output_parser import ParserConfig
from longreach_server.generation import Delta, Job
from longreach_server.text.detokenizer import Detokenizer
from longreach_server.text.truncation import Prompt

MAX_BATCH = 1024

router = APIRouter(route_class=BodyRoute)


def _as_batch(prompt: Any) -> Any:
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


OnePrompt = Annotated[
    Annotated[Text, Tag("as one")] | Annotated[TokenIds, Tag("as list")], Discriminator(list_or_scalar_tag)
]


class CompletionRequest(ChoicesRequest):
    unsupported: ClassVar = ChoicesRequest.unsupported | {"suffix": ("",)}
    has_token_ids: ClassVar = True

    prompt: Annotated[
        list[OnePrompt],
        Field(max_length=MAX_BATCH, fail_fast=True),
        BeforeValidator(_as_batch, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
    ]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def build_jobs(self, context: RequestContext) -> list[Job]:
        service, namespace, grammar = context.service, self.namespace(context), None
        if answer := self.answer_format(self.response_format.answer_format()):
            grammar = build_grammar(answer.grammar, answer.field, service.tokenizer, namespace)
        prompt_logprobs = self.logprobs if self.echo else None
        sampling = self.sampling(
            service, logprobs=self.logprobs, prompt_logprobs=prompt_logprobs, grammar=grammar
        )
        budget, jobs = self.budget(service, sampling), []
        for given in self.prompt:
            if isinstance(given, str):
                prompt = service.truncator.fit(given, self.add_special_tokens, budget, namespace)
            else:
                service.engine.check_tokens(given, "prompt")
                prompt = Prompt(array("i", given))
            jobs += self.for_each_choice(self.job(context, prompt, sampling, ParserConfig()))
        check_prompts(jobs)
        returned_by = "echo" if self.echo else "return_token_ids" if self.return_token_ids else None
        return bound_reply(jobs, service.engine.info.limit, self.stream, returned_by)


class _Completion(Choices):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, context: RequestContext, request: CompletionRequest) -> None:
        super().__init__(context, request, request.build_jobs(context))
        skipped = self._tokenizer.control_ids if request.skip_special_tokens else frozenset()
        self._echoes = [self._echo(job, skipped) for job in self._jobs[:: request.n] if request.echo]

    @override
    def content(self, index: int, deltas: list[Delta], first: bool) -> Json:
        job = self._jobs[index]
        text = "".join(
            event.text for delta in deltas for event in delta.events if isinstance(event, events.Text)
        )
        echo, offsets = self._echoes[index // self._request.n] if self._echoes else ("", [])
        content: Json = {"text": echo + text if first else text, "logprobs": None}
        if job.sampling.logprobs is not None and deltas:
            rows = [
                (each.output.token, each.output.logprobs, len(echo) + each.offset)
                for each in self._generated_tokens(index, deltas)
            ]
            if first and self._echoes:
                rows[:0] = zip(
                    job.prompt.tokens, (None, *deltas[0].output.prompt_logprobs), offsets, strict=True
                )
            content["logprobs"] = {
                "tokens": [self._token_text(token) for token, _, _ in rows],
                "token_logprobs": [logprobs and logprobs.chosen for _, logprobs, _ in rows],
                # A generator, so that each dictionary exists only while it is serialized.
                "top_logprobs": (logprobs and self._top(token, logprobs) for token, logprobs, _ in rows),
                "text_offset": [offset for _, _, offset in rows],
            }
        if first and self._request.return_token_ids:
            content["prompt_token_ids"] = list(job.prompt.tokens)
        return content

    def _top(self, token: int, logprobs: Logprobs) -> dict[str, float]:
        """Where two tokens have the same text, the likelier keeps it."""
        top: dict[str, float] = {}
        for other, logprob in (*logprobs.top, (token, logprobs.chosen)):
            top.setdefault(self._token_text(other), logprob)
        return top

    def _echo(self, job: Job, skipped: frozenset[int]) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens begins."""
        detokenizer, texts, offsets = Detokenizer(self._tokenizer, False, skipped), [], []
        for token in job.prompt.tokens:
            offsets.append(detokenizer.length)
            texts.append(detokenizer.feed(token))
        return "".join(texts) + detokenizer.flush(), offsets


@router.post("/v1/completions")
def create_completion(body: CompletionRequest, context: Context) -> Response:
    body.check(context.service)
    context.admit(len(body.prompt) * body.n)
    return _Completion(context, body).reply()
