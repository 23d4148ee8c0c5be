"""The TOML file of a cost model."""

from __future__ import annotations

import codecs
import os
import re
import tomllib
from typing import Any

import tomlkit

from autoshard.costs.fields import FIELDS, unknown_name
from autoshard.errors import AutoshardError
from autoshard.files import read_bytes, write_text
from autoshard.limits import MOST_NESTING, TOO_DEEP, is_too_deep

VERSION = 1
# tomllib takes quadratic time over a key of many parts.
_LONG_KEY = re.compile(rf"""(\.[ \t]*("[^"\n]*"|'[^'\n]*'|[\w-]++)[ \t]*){{{MOST_NESTING}}}""")


def read(path: str | os.PathLike[str]) -> tuple[str | None, dict[str, Any]]:
    """The base preset that a file names, if any, and its fields."""
    try:
        data = read_bytes(path, "cost model")
        # Windows editors add a byte order mark, and PowerShell redirects to UTF-16.
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = re.sub(r"\r\n?", "\n", data.decode("utf-16" if utf16 else "utf-8-sig"))
        if _LONG_KEY.search(text) or is_too_deep(fields := tomllib.loads(text)):
            raise RecursionError
    except RecursionError:
        raise AutoshardError(f"It is {TOO_DEEP}. Start from a file that CostModel.save wrote.") from None
    except OSError as error:
        raise AutoshardError(f"It cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise AutoshardError(f"Byte {error.start} is not UTF-8. Save the file as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        # The line's repr shows what an editor hides, such as a no-break space pasted from a web page.
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1 if number else -1]
        raise AutoshardError(f"It is not valid TOML: {error}, in {line!r}.") from error
    version = fields.pop("version", None)
    if version is None:
        raise AutoshardError(f"It has no version. Put `version = {VERSION}` on its first line.")
    if str(version) != str(VERSION):
        raise AutoshardError(f"It has version {version!r}, and this release of autoshard reads version {VERSION}.")
    known = ["version", "base", *FIELDS]
    for key in fields:
        if key not in known:
            raise unknown_name("cost model field", key, known)
    return fields.pop("base", None), fields


def write(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    header = "# An autoshard cost model. Units: seconds, bytes, bytes per second and FLOP per second.\n"
    write_text(path, "cost model", header + tomlkit.dumps({"version": VERSION, **fields}))
