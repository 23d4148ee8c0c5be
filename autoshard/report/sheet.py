"""A report as notes and tables, and how a terminal shows it. Nothing in it is ever read as markup."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import rich.table
from rich.console import Console, ConsoleOptions
from rich.text import Text

from autoshard.report.words import printable

_LABEL = "bold cyan"
_ENDLESS = 100_000  # columns, so that rich neither wraps nor cuts a row


class Note(NamedTuple):
    """A note is a line of text with a label before it."""

    label: str
    text: str


class Table(NamedTuple):
    """A table holds rows of plain text, which the terminal and the page each lay out in their own way."""

    header: Sequence[str]  # the first is also the table's title
    align: str  # "<" or ">" for each column
    rows: Sequence[Sequence[str]]
    footer: str = ""


class CodeBlock(NamedTuple):
    """A code block holds lines to copy, which therefore begin at the margin."""

    title: str
    lines: Sequence[str]


Section = Table | CodeBlock | list[Note]


@dataclass(frozen=True, repr=False)
class TextReport:
    """Lays out notes and tables, with one line for each note or row. `str` is plain, and rich adds emphasis."""

    title: str
    sections: Sequence[Section]

    def lines(self) -> Iterator[Text]:
        yield Text(printable(self.title), "bold")
        for section in filter(None, self.sections):
            yield Text()
            if isinstance(section, Table):
                yield from _table_lines(section)
            elif isinstance(section, CodeBlock):
                yield Text(section.title, _LABEL)
                yield from (Text(printable(line)) for line in section.lines)
            else:
                yield from _note_lines(section)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        return self.lines()

    def __repr__(self) -> str:
        return "\n".join(line.plain for line in self.lines())


class Report(abc.ABC):
    """This is the base of the results that print as a `TextReport`."""

    @abc.abstractmethod
    def __rich__(self) -> TextReport: ...

    def __repr__(self) -> str:
        return repr(self.__rich__())


def _note_lines(notes: list[Note]) -> Iterator[Text]:
    return _aligned("<<", [[Text(note.label, _LABEL), Text(printable(note.text))] for note in notes])


def _table_lines(table: Table) -> Iterator[Text]:
    header = [Text(printable(cell), _LABEL) for cell in table.header]
    yield from _aligned(table.align, [header, *([Text(printable(cell)) for cell in row] for row in table.rows)])
    if table.footer:
        yield Text(printable(table.footer), "dim")


def _aligned(align: str, rows: Sequence[Sequence[Text]]) -> Iterator[Text]:
    columns = [rich.table.Column(justify="left" if side == "<" else "right") for side in align]
    grid = rich.table.Table.grid(*columns, padding=(0, 2))
    for row in rows:
        grid.add_row(*row)
    for segments in Console(width=_ENDLESS, height=1).render_lines(grid, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        yield line
