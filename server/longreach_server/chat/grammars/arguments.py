"""The grammar of one tool's arguments, in the model's own notation.

llguidance enforces a schema on JSON. In other notations the objects, arrays and strings are written here,
and only the values that look the same as in JSON are left to it.
"""

import json
import re
from typing import Any

from longreach_server.chat.formats import ObjectArguments, TagArguments, is_marker, pieces
from longreach_server.chat.grammars.lark import Lark, check_schema
from longreach_server.chat.schemas import Schema, branches, literals, schema_types

_KEY = r"/[a-zA-Z_][a-zA-Z0-9_.-]*/"
_UNSUPPORTED = {"$ref", "allOf", "not", "if", "prefixItems", "contains", "uniqueItems", "propertyNames"}
_UNSUPPORTED |= {"dependentRequired", "dependentSchemas", "patternProperties"}
_UNSUPPORTED |= {"minProperties", "maxProperties"}
_LOOKS_LIKE_JSON = r"/\s*([\[{](?s:.*)|[-+0-9.eE]+|[tT]rue|[fF]alse)\s*/"  # a parser may take it for that
_TYPES = ("string", "number", "boolean", "null", "array", "object")


def arguments_grammar(lark: Lark, notation: ObjectArguments | TagArguments, parameters: Schema) -> str:
    parameters = parameters | {"type": "object"}
    if isinstance(notation, ObjectArguments) and notation.is_json:
        return lark.json(parameters, notation.colon, notation.comma)
    check_schema(parameters)
    return _ArgumentsGrammar(lark, notation, parameters).write()


class _ArgumentsGrammar:
    def __init__(self, lark: Lark, notation: ObjectArguments | TagArguments, root: Schema) -> None:
        self._lark, self._notation, self._root = lark, notation, root
        self._value_rules: dict[str, str] = {}  # by schema, so that a recursive one ends

    def write(self) -> str:
        members = self._lark.one_of(self._members(branch) for branch in self._branches(self._root))
        if isinstance(self._notation, TagArguments):
            return members
        opener, closer = map(self._lark.format_text, self._notation.brackets)
        return f"{opener} {members} {closer}"

    def _branches(self, schema: Any) -> list[Schema]:
        """Each has one type, or lists its values."""
        typed: list[Schema] = []
        for branch in branches(schema, self._root) if schema is not False else []:
            if branch.get("uniqueItems") is False:
                del branch["uniqueItems"]
            if unsupported := _UNSUPPORTED.intersection(branch):
                raise ValueError(f"{min(unsupported)} is not supported in this model's format for calls")
            is_open = "type" not in branch and literals(branch) is None
            typed += [branch | {"type": name} for name in _TYPES] if is_open else [branch]
        return typed

    def _members(self, schema: Schema) -> str:
        """An object's members: those that the schema lists, in order, or else any."""
        lark, notation = self._lark, self._notation
        between = notation.separator if isinstance(notation, TagArguments) else notation.comma
        separator, properties = lark.format_text(between), schema.get("properties", {})
        names = schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(names, list) and all(map(_is_text, names))):
            raise ValueError("properties must be an object, and required a list of names")
        required = dict.fromkeys(names)
        others = schema.get("additionalProperties", {})
        properties = properties | {key: others for key in required if key not in properties}
        if not properties and others is not False:
            member = self._member(_KEY, others)
            return lark.rule(f"({member} ({separator} {member})*)?")

        is_sorted = isinstance(notation, ObjectArguments) and notation.sorted_keys
        from_first, from_later = '""', '""'  # the members from here on: with none before them, and with some
        for key in reversed(sorted(properties, key=str.lower) if is_sorted else list(properties)):
            member = self._member(lark.client_text(key), properties[key])
            from_first = lark.rule(f"{member} {from_later}" + ("" if key in required else f" | {from_first}"))
            from_later = lark.rule(f"({separator} {member}){'' if key in required else '?'} {from_later}")
        return from_first

    def _member(self, key: str, schema: Any) -> str:
        lark, notation = self._lark, self._notation
        if isinstance(notation, TagArguments):
            options = self._branches(schema)
            types = schema_types(schema, self._root)
            values = [
                self._tagged_value(each, notation, bool(types - {"string", "null"})) for each in options
            ]
            return lark.rule(f"{lark.format_text(notation.key_open)} {key} {lark.one_of(values)}")
        value = self._value(schema, notation) if is_marker(notation.quote) else self._json(schema)
        return lark.rule(f"{key} {lark.format_text(notation.colon)} {value}")

    def _tagged_value(self, schema: Schema, tags: TagArguments, in_union: bool) -> str:
        lark, values = self._lark, literals(schema)
        before_string, before_other, close = map(
            lark.format_text, (tags.before_string, tags.before_other, tags.value_close)
        )
        if values is None and schema["type"] == "boolean":
            values = [False, True]
        if values is not None:
            starts = (before_string if _is_text(value) else before_other for value in values)
            texts = (lark.client_text(tags.write_value(value)) for value in values)
            return lark.one_of(f"{start} {text} {close}" for start, text in zip(starts, texts, strict=True))
        if schema["type"] == "string":
            return f"{before_string} {self._bare_string(schema, tags.value_close, in_union)}"
        return f"{before_other} {self._json(schema)} {close}"

    def _value(self, schema: Any, notation: ObjectArguments) -> str:
        key = json.dumps(schema)
        if key not in self._value_rules:
            self._value_rules[key] = name = self._lark.declare()
            options = [self._typed_value(branch, notation) for branch in self._branches(schema)]
            self._lark.define(name, self._lark.one_of(options))
        return self._value_rules[key]

    def _typed_value(self, schema: Schema, notation: ObjectArguments) -> str:
        lark, quote = self._lark, self._lark.format_text(notation.quote)
        if (values := literals(schema)) is not None:
            return lark.one_of(
                f" {quote} ".join(map(lark.client_text, notation.write_value(value).split(notation.quote)))
                for value in values
            )
        match schema["type"]:
            case "string":
                return f"{quote} {self._bare_string(schema, notation.quote)}"
            case "object":
                return f'"{{" {self._members(schema)} "}}"'
            case "array" if schema.get("maxItems") == 0:
                return '"[]"'
            case "array":
                item, (fewest, most) = self._value(schema.get("items"), notation), _bounds(schema, "Items")
                others = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
                items = f"{item} ({lark.format_text(notation.comma)} {item}){others}" if most != 1 else item
                return f'"[" ({items}){"" if fewest else "?"} "]"'
        return self._json(schema)

    def _bare_string(self, schema: Schema, close: str, in_union: bool = False) -> str:
        """A string in which nothing is escaped, and the text that closes it."""
        lark, (shortest, longest) = self._lark, _bounds(schema, "Length")
        conditions = [
            lark.text_without([close.strip()]),
            f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/",
        ]
        if longest is not None and lark.token_id(pieces(close.strip())[0]) is None:
            # llguidance cannot afford both conditions. The closing text ends the match by itself, so it
            # only has to be kept out of the shortest length.
            start = rf"[^<]{{{shortest - 1}}}[^<\n]" if shortest else ""
            conditions = [f"/{start}(?s:.{{0,{longest - shortest}}})/"]
        if isinstance(pattern := schema.get("pattern"), str):
            conditions.append(lark.regex(_as_whole_match(pattern)))
        if in_union:
            conditions.append(f"~{_LOOKS_LIKE_JSON}")
        return lark.text_then(lark.terminal(" & ".join(conditions)), close)

    def _json(self, schema: Any) -> str:
        """A part of the schema, as JSON. Its references still lead into the whole."""
        part = schema if isinstance(schema, dict) else {}
        if '"$ref"' in json.dumps(part):
            part = _rebased(part) | {"$defs": {"whole": _rebased(self._root)}}
        return self._lark.json(part)


def _as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored."""
    ends_anchored = re.search(r"(?<!\\)(\\\\)*\$\Z", pattern)
    before, after = "" if pattern.startswith("^") else "(?s:.*)", "" if ends_anchored else "(?s:.*)"
    return f"{before}({(pattern[:-1] if ends_anchored else pattern).removeprefix('^')}){after}"


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _bounds(schema: Schema, suffix: str) -> tuple[int, int | None]:
    low, high = schema.get(f"min{suffix}", 0), schema.get(f"max{suffix}")
    if not (isinstance(low, int) and isinstance(high, int | None)):
        raise ValueError(f"min{suffix} and max{suffix} must be whole numbers")
    return low, high


def _rebased(value: Any) -> Any:
    if isinstance(value, list):
        return [_rebased(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item.replace("#", "#/$defs/whole", 1) if key == "$ref" and _is_text(item) else _rebased(item)
        for key, item in value.items()
    }
