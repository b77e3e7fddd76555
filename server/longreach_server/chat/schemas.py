"""Looking inside a tool's JSON schema. Clients send anything there, so nothing is assumed of its shape."""

from typing import Any

type Schema = dict[str, Any]

_MAX_BRANCHES, _MAX_KEYWORDS = 256, 64  # parsers call `branches` on the event loop
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs"}
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def resolve(reference: str, root: Schema) -> Any:
    """The target of a local `$ref`, or None."""
    target: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, with `$ref`, `anyOf`, `oneOf` and lists of types expanded."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_BRANCHES):
        if not pending:
            return found
        schema = pending.pop(0)
        schema = dict(schema) if isinstance(schema, dict) else {}
        if isinstance(schema.get("$ref"), str) and isinstance(resolve(schema["$ref"], root), dict):
            options = [resolve(schema.pop("$ref"), root)]
        elif keyword := next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), None):
            options = schema.pop(keyword)
        elif isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
            options = schema.pop("allOf")
        elif isinstance(schema.get("type"), list):
            options = [{"type": name} for name in schema.pop("type")]
        else:
            found.append(schema)
            continue
        if len(options) > _MAX_BRANCHES or len(schema) > _MAX_KEYWORDS:
            break
        pending += [_both(schema, option) for option in options if isinstance(option, dict)]
    return [{"$ref": "#"}]  # a cycle, or too many to tell apart


def _both(first: Schema, second: Schema) -> Schema:
    """One schema for what satisfies two. Keywords that cannot be merged are left under `allOf`."""
    merged = first | second
    for key in first.keys() & second.keys() - _ANNOTATIONS:
        ours, theirs = first[key], second[key]
        if key == "required" and isinstance(ours, list) and isinstance(theirs, list):
            merged[key] = ours + theirs
        elif key == "properties" and isinstance(ours, dict) and isinstance(theirs, dict):
            shared = {
                name: _both_properties(ours[name], theirs[name]) for name in ours.keys() & theirs.keys()
            }
            merged[key] = ours | theirs | shared
        elif ours != theirs:
            merged["allOf"] = [{key: ours}, {key: theirs}]
    return merged


def _both_properties(first: Any, second: Any) -> Schema:
    are_objects = isinstance(first, dict) and isinstance(second, dict)
    return _both(first, second) if are_objects else {"allOf": [first, second]}


def literals(branch: Schema) -> list[Any] | None:
    """The only values that a branch allows, if it lists them."""
    if "const" in branch:
        return [branch["const"]]
    return branch["enum"] if isinstance(branch.get("enum"), list) else None


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def schema_types(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a value may have. Empty if the schema does not say."""
    types: set[str] = set()
    for branch in branches(schema, root):
        if (values := literals(branch)) is not None:
            types.update(map(type_name, values))
        elif isinstance(branch.get("type"), str):
            types.add(branch["type"])
    return types | {"integer"} if "number" in types else types


def argument_types(parameters: Schema | None, key: str) -> set[str]:
    types: set[str] = set()
    for whole in branches(parameters, parameters or {}):
        properties = whole.get("properties")
        schema = properties.get(key) if isinstance(properties, dict) else None
        types |= schema_types(schema or whole.get("additionalProperties"), parameters or {})
    return types
