"""`vllm-probes review`: a spreadsheet of the traffic most worth labelling, which `fit` reads back."""

import csv
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from ..evaluation.review import Pick, Traffic, most_worth_labelling
from ..fitting.cells import json_cells, labels_cell, shown_text, text_cell, without_text
from ..fitting.examples import iter_examples
from .printing import say

COLUMN_WIDTHS = {"text": 80, "labels": 24, "why": 48, "request_id": 24}  # In characters.
Row = dict[str, str]


def run(args: Namespace) -> None:
    if args.rows < 1:
        raise ValueError(f"--rows must be at least 1; got {args.rows}")
    if args.out.suffix.lower() not in (".csv", ".xlsx"):
        raise ValueError(f"--out must end in .csv or .xlsx; got {args.out}")
    if args.out.exists():
        raise ValueError(f"{args.out} exists, and may hold your labels; choose another --out, and give it to --skip")
    traffic = Traffic.of(
        (line for path in args.data for line in iter_examples(path)),
        labelled=(row for path in args.skip for row in iter_examples(path)),
        tenant=args.tenant,
    )
    if len(traffic.tenants) > 1 and args.tenant is None:
        say(f"warning: mixing {len(traffic.tenants)} tenants, whose probes may differ; --tenant picks from one")
    picks = most_worth_labelling(traffic, args.rows, args.only or ())
    write_spreadsheet(args.out, list(map(row_of, picks)))
    say(f"Wrote {len(picks)} of {len(traffic.candidates)} distinct prompts to {args.out}.")
    say("Correct `labels` in every row, or delete the row. Then give the file to `fit --data`, beside your examples.")


def row_of(pick: Pick) -> Row:
    candidate = pick.candidate
    text, context = without_text(candidate.messages, candidate.shown)
    # A client may choose its request's id. Some regions' Excel would start a new cell at a semicolon.
    request_id = shown_text(candidate.request_id).replace(";", "%3B")
    return {
        "text": text_cell(text),
        "labels": labels_cell(pick.guess),
        "why": text_cell(pick.why),
        "request_id": text_cell(request_id),
        **json_cells("review_context", context),
        **(json_cells("tools", candidate.tools) if candidate.tools else {}),
    }


def write_spreadsheet(path: Path, rows: Sequence[Row]) -> None:
    """Whole or not at all, never over another file, and as private as the audit log."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    table = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".review-") as folder:
        staged = Path(folder, path.name)
        (_write_workbook if path.suffix.lower() == ".xlsx" else _write_csv)(staged, table)
        staged.chmod(0o600)
        path.touch(exist_ok=False)  # Another run may have taken the name since we looked.
        staged.replace(path)


def _write_csv(path: Path, table: Sequence[Sequence[str]]) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark to read UTF-8.
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(table)


def _write_workbook(path: Path, table: Sequence[Sequence[str]]) -> None:
    import openpyxl  # Slow to import.
    from openpyxl.styles import Alignment

    book = openpyxl.Workbook()
    sheet = book.worksheets[0]
    sheet.freeze_panes = "A2"
    for letter, width in zip("ABCD", COLUMN_WIDTHS.values(), strict=True):
        sheet.column_dimensions[letter].width = width
    for row, texts in enumerate(table, 1):
        for column, text in enumerate(texts, 1):
            cell = sheet.cell(row, column, text)
            cell.data_type, cell.number_format = "s", "@"  # Text, also after an edit.
            cell.alignment = Alignment(vertical="top", wrap_text=column <= len(COLUMN_WIDTHS))
    book.save(path)
