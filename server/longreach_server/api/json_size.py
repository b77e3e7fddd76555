"""Counting the values in JSON without parsing it. Parsed, the three bytes of `{},` take over seventy."""

import re
from collections.abc import Iterable

from longreach_engine import RequestError
from longreach_server.text.cancellation import stop_if_cancelled

MAX_VALUES = 1 << 19

_SLICE = 1 << 16  # characters
_BLANKS = str.maketrans("", "", " \t\r\n")
_NUMBER_IN_LIST = re.compile(",[0-9]")


def check_values(texts: Iterable[str], what: str, field: str | None = None, but_ids: bool = False) -> None:
    """Refuse JSON texts that have too many values in all. With `but_ids`, lists of numbers count as one."""
    texts = list(texts)
    if sum(map(len, texts)) <= MAX_VALUES:
        return
    if sum(_count_values(text, but_ids) for text in texts) > MAX_VALUES:
        raise RequestError(f"There are more than the limit of {MAX_VALUES:,} JSON values in {what}.", field)


def _count_values(text: str, but_ids: bool) -> int:
    """A comma or an opening bracket comes before each value. This stops soon after the limit."""
    count, in_string, open_escape = 0, 0, ""
    for start in range(0, len(text), _SLICE):
        stop_if_cancelled()
        part = (open_escape + text[start : start + _SLICE]).replace("\\\\", "").replace('\\"', "")
        open_escape = "\\" if part.endswith("\\") else ""
        between_quotes = part.split('"')
        structure = '"'.join(between_quotes[in_string::2]).translate(_BLANKS)
        in_string = (in_string + len(between_quotes) - 1) % 2
        count += sum(map(structure.count, ",[{"))
        if but_ids:
            count -= len(_NUMBER_IN_LIST.findall(structure))
        if count > MAX_VALUES:
            break
    return count
