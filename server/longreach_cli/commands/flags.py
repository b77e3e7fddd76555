"""Deriving a command's flags from dataclasses, so that each list of settings is written once."""

import inspect
import json
from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from functools import wraps
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError
from typer.models import ParameterInfo

from longreach_engine.config import Flag

type Command = Callable[..., None]


@dataclass(frozen=True)
class _Setting:
    """A parameter of a command, or a field of a dataclass that the command takes."""

    name: str
    annotation: Any
    default: Any

    @property
    def flag(self) -> Flag | None:
        return next((item for item in self._metadata if isinstance(item, Flag)), None)

    @property
    def on_command_line(self) -> bool:
        return any(isinstance(item, Flag | ParameterInfo) for item in self._metadata)

    @property
    def flag_name(self) -> str:
        return self.flag.name if self.flag and self.flag.name else self.name

    @property
    def _metadata(self) -> tuple[object, ...]:
        return getattr(self.annotation, "__metadata__", ())


def expand_dataclasses(command: Command, env_prefix: str | None = None) -> Command:
    """Wrap a command so that typer sees the fields of its dataclass parameters in their place.

    A field is on the command line if it is annotated with a `Flag`, or with typer's own `Option`. Any other
    field takes the value of the flag with its name, or else its default. With `env_prefix`, every `Flag`
    can also be set by an environment variable.
    """
    parameters = inspect.signature(command).parameters.values()

    @wraps(command)
    def wrapper(**values: Any) -> None:
        arguments = {
            parameter.name: _build(parameter.annotation, values)
            if is_dataclass(parameter.annotation)
            else values[parameter.name]
            for parameter in parameters
        }
        command(**arguments)

    settings = [setting for parameter in parameters for setting in _settings_of(parameter)]
    flags = _in_help_order([setting for setting in settings if setting.on_command_line])
    expanded = [_typer_parameter(setting, env_prefix) for setting in flags]
    wrapper.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded}
    return wrapper


def _settings_of(parameter: inspect.Parameter) -> Iterator[_Setting]:
    if is_dataclass(parameter.annotation):
        yield from map(_field_setting, fields(parameter.annotation))
    else:
        yield _Setting(parameter.name, parameter.annotation, parameter.default)


def _field_setting(field: Field[Any]) -> _Setting:
    if field.default_factory is not MISSING:
        return _Setting(field.name, field.type, field.default_factory())
    default = inspect.Parameter.empty if field.default is MISSING else field.default
    return _Setting(field.name, field.type, default)


def _build(settings_class: Any, values: dict[str, Any]) -> object:
    """A flag that typer gives as None was absent, so its field keeps the default."""
    arguments = {}
    for setting in map(_field_setting, fields(settings_class)):
        if (value := values.get(setting.flag_name)) is not None:
            arguments[setting.name] = tuple(value) if isinstance(value, list) else value
    return settings_class(**arguments)


def _in_help_order(settings: list[_Setting]) -> list[_Setting]:
    ordered = list(settings)
    for setting in settings:
        if setting.flag and setting.flag.listed_after:
            ordered.remove(setting)
            names = [other.flag_name for other in ordered]
            ordered.insert(names.index(setting.flag.listed_after) + 1, setting)
    return ordered


def _typer_parameter(setting: _Setting, env_prefix: str | None) -> inspect.Parameter:
    annotation, default = setting.annotation, setting.default
    if flag := setting.flag:
        value_type = _without_none(get_args(annotation)[0])
        options: dict[str, Any] = {
            "help": flag.help,
            "min": flag.min,
            "max": flag.max,
            "show_default": flag.shown_default or True,
            "envvar": env_prefix + setting.flag_name.upper() if env_prefix else None,
        }
        if flag.byte_size:
            options |= {"parser": _parse_byte_size, "metavar": "SIZE"}
        elif get_origin(value_type) is dict:
            value_type, default = str, None  # typer refuses dict, and leaves the type to the parser
            options |= {"parser": _parse_json_object, "metavar": "JSON"}
        elif get_origin(value_type) is tuple:
            value_type, default = list[get_args(value_type)[0]], None  # type: ignore[misc]
        declare = typer.Argument if flag.positional else typer.Option
        annotation = Annotated[value_type, declare(**options)]
    return inspect.Parameter(
        setting.flag_name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _without_none(value_type: Any) -> Any:
    """`X`, given either `X` or `X | None`."""
    return get_args(value_type)[0] if isinstance(value_type, UnionType) else value_type


def _parse_byte_size(text: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise typer.BadParameter(f"{text!r} is not a size such as 512MiB or 4GB.") from None


def _parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise typer.BadParameter(f'{text!r} is not a JSON object such as {{"name": "value"}}.')
    return value
