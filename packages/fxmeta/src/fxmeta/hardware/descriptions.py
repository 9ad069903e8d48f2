"""Read and write the TOML files that describe devices and clusters."""

from __future__ import annotations

import codecs
import difflib
import json
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

FORMAT = 1
MAX_BYTES = 2**20
MAX_ITEMS = 1000
MAX_WORD = 200
MAX_KEY_PARTS = 32
# An unclosed string matches too, so that no text is scanned twice.
_TEXT_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)


def suggest(word: str, known: Collection[str]) -> str:
    """The end of an error about `word`: the nearest known word, or else all of them."""
    close = difflib.get_close_matches(word.strip().lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


def read_description(
    source: str | os.PathLike[str],
    noun: str,
    built_in: Collection[str],
    build: Callable[[dict[str, Any], str], T],
) -> T:
    """Read a description file, naming it in any error.

    Args:
        source: What the user gave, which was not a built-in name.
        noun: What is described, such as "device".
        built_in: The names that `source` may be a misspelling of.
        build: Makes the result from the file's table and a default name.
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a {noun} is a description, a name or a file, not {source!r}")
    path = Path(source).expanduser()
    is_name = isinstance(source, str) and not path.suffix and len(path.parts) < 2
    if is_name and not os.path.isfile(path):
        raise ValueError(f"no {noun} is named {source!r}; {suggest(str(source), built_in)}")
    try:
        with path.open("rb") as file:
            table = _parse(file.read(MAX_BYTES + 1))
        return build(table, path.stem)
    except OSError as error:
        raise ValueError(f"cannot read the {noun} file {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error!s:.500}") from None
    except RecursionError:
        raise ValueError(f"{path}: its keys or values are nested too deeply") from None


def _parse(raw: bytes) -> dict[str, Any]:
    if len(raw) > MAX_BYTES:
        raise ValueError("a description is at most 1 MiB")
    # Text copied from a web page has no-break spaces, which look the same and which TOML refuses.
    text = re.sub(r"\r\n?", "\n", _decode(raw)).replace("\N{NO-BREAK SPACE}", " ")
    _check_size(text)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1 if number else -1][:80]
        is_unquoted = re.search(r"=\s*[^\s\"'[{]", line) and "overwrite" not in str(error)
        hint = '; text and values with units need straight quotes: "80 GiB"' if is_unquoted else ""
        raise ValueError(f"not valid TOML: {error}: {line!r}{hint}") from None
    version = table.pop("format", FORMAT)
    if type(version) is not int or version < 1:
        raise ValueError(f"format must be a whole number such as {FORMAT}, not {version!r}")
    if version > FORMAT:
        raise ValueError(f"format {version} is newer than this version reads ({FORMAT}); upgrade")
    if not table:
        raise ValueError("the file describes nothing")
    return table


def _check_size(text: str) -> None:
    """The parser's memory grows with the square of a dotted key, and far faster than a number."""
    bare = _TEXT_OR_COMMENT.sub(" ", text)
    if sum(map(bare.count, ".=,[{")) > MAX_ITEMS:
        raise ValueError(f"a description has at most {MAX_ITEMS:,} keys, key parts and values")
    if max(map(len, re.split(r"[\s=,]++", bare))) > MAX_WORD:
        raise ValueError(f"a key or a number has at most {MAX_WORD} characters")
    if any(key.count(".") >= MAX_KEY_PARTS for key in re.split(r"[=,\n]", bare)):
        raise ValueError(f"a key is nested too deeply: it has at most {MAX_KEY_PARTS} parts")


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text; save the file as UTF-8") from None


class Table:
    """One table of a description, whose errors name the key at fault."""

    def __init__(self, values: object, keys: Collection[str]) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"expected a table with {', '.join(keys)}, not {values!r}")
        for key in values:
            if key not in keys:
                raise ValueError(f"unknown key {key!r}; {suggest(str(key), keys)}")
        self.values = values

    def get(self, key: str, parse: Callable[[Any], T], default: T | None = None) -> T:
        """Parse the value of `key`, which is required unless it has a default."""
        if key not in self.values:
            if default is None:
                raise ValueError(f"the key {key!r} is missing")
            return default
        try:
            return parse(self.values[key])
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None


def parse_text(value: object) -> str:
    """Accept one line of text."""
    if not isinstance(value, str) or not value.strip() or len(value.splitlines()) > 1:
        raise ValueError(f"expected one line of text in quotes, not {value!r}")
    return value.strip()


def parse_share(value: object) -> float:
    """Accept a number from 0 to 1, quoted or not."""
    if isinstance(value, str) and re.fullmatch(r"[01]?\.[0-9]+|[01]", value):
        return parse_share(float(value))
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"expected a number from 0 to 1, not {value!r}")
    return float(value)


def parse_flag(value: object) -> bool:
    """Accept `true` or `false`, quoted or not."""
    if str(value).lower() not in ("true", "false"):
        raise ValueError(f"expected true or false, not {value!r}")
    return str(value).lower() == "true"


def parse_count(value: object) -> int:
    """Accept a whole number from 1 up, quoted or not."""
    if isinstance(value, str) and value.isdecimal():
        return parse_count(int(value))
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"expected a whole number from 1 up, not {value!r}")
    return value


def to_toml(table: Mapping[str, Any]) -> str:
    """Write plain data as a description file."""
    return "\n".join(_toml_lines({"format": FORMAT, **table}, "")) + "\n"


def _toml_lines(table: Mapping[str, Any], prefix: str) -> list[str]:
    values, sections = [], []
    for key, value in table.items():
        if isinstance(value, Mapping):
            sections += ["", f"[{prefix}{key}]", *_toml_lines(value, f"{prefix}{key}.")]
        elif isinstance(value, list) and value and isinstance(value[0], Mapping):
            for item in value:
                sections += ["", f"[[{prefix}{key}]]", *_toml_lines(item, f"{prefix}{key}.")]
        else:
            values.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    return values + sections
