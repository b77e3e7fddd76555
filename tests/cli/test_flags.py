"""Deriving flags from dataclasses."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any

import pytest
import typer
from typer.testing import CliRunner

from longreach_cli.commands import app
from longreach_cli.commands.flags import expand_dataclasses
from longreach_engine import EngineConfig
from longreach_engine.config import Flag


@dataclass(frozen=True)
class Example:
    model: str
    tags: Annotated[tuple[str, ...], Flag("Repeatable.", name="tag")] = ()
    template_kwargs: Annotated[dict[str, Any], Flag("JSON.")] = field(default_factory=dict)
    overrides: Annotated[dict[str, Any] | None, Flag("Optional JSON.")] = None
    verbose: Annotated[bool, Flag("A switch.")] = False
    retries: Annotated[int, Flag("Bounded.", min=1, max=9)] = 3
    not_a_flag: int = 7


def run(*arguments, env=None):
    """The result, and the arguments of each call that reached the command."""
    calls, example_app = [], typer.Typer()

    def command(example: Example, config: EngineConfig):
        calls.append((example, config))

    example_app.command()(expand_dataclasses(command, env_prefix="EXAMPLE_"))
    return CliRunner().invoke(example_app, ["m", *arguments], env=env), calls


def test_absent_flags_leave_the_dataclasses_defaults():
    assert run()[1] == [(Example("m"), EngineConfig("m"))]


def test_flags_and_variables_set_fields_of_each_type():
    expected = Example("m", ("a", "b"), {"x": [1]}, {}, verbose=True), EngineConfig("m", kv_memory=2048)
    flags = "--tag", "a", "--tag", "b", "--template-kwargs", '{"x": [1]}', "--overrides", "{}", "--verbose"
    assert run(*flags, "--kv-memory", "2KiB")[1] == [expected]
    variables = {
        "EXAMPLE_TAG": "a b",
        "EXAMPLE_TEMPLATE_KWARGS": '{"x": [1]}',
        "EXAMPLE_OVERRIDES": "{}",
        "EXAMPLE_VERBOSE": "1",
        "EXAMPLE_KV_MEMORY": "2KiB",
    }
    assert run(env=variables)[1] == [expected]


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--template-kwargs", "{", "not a JSON object"),
        ("--template-kwargs", "[]", "not a JSON object"),
        ("--kv-memory", "much", "not a size"),
        ("--retries", "0", "Invalid value for '--retries'"),
        ("--not-a-flag", "1", "No such option"),
    ],
)
def test_a_bad_flag_is_a_usage_error(flag, value, cause):
    result, calls = run(flag, value)
    unwrapped = " ".join(result.stderr.replace("│", " ").split())  # typer draws a box around the message
    assert (result.exit_code, calls) == (2, []) and cause in unwrapped


def test_serve_has_a_flag_and_a_variable_for_each_engine_setting_but_two():
    variables = {flag.name: flag.envvar for flag in typer.main.get_command(app).commands["serve"].params}
    assert {setting.name for setting in fields(EngineConfig)} - set(variables) == {
        "max_running",
        "max_step_tokens",
    }
    assert all(variable == f"LONGREACH_{name.upper()}" for name, variable in variables.items())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--threads", "0"], "threads is 0; use a finite value of at least 1."),
        (["--api-key", " a"], "An --api-key is empty, or starts or ends with a space."),
    ],
)
def test_invalid_settings_give_a_one_line_error(flags, message):
    result = CliRunner().invoke(app, ["serve", "model", *flags])
    assert (result.exit_code, result.stderr) == (1, f"longreach: {message}\n")
