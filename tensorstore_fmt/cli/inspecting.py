"""`tsf inspect`: one report as plain data, printed as JSON or for people."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer

from .. import storage
from ..checkpoints import kept
from ..checkpoints.checks import VERDICT_WORDS, CheckFiles, verdict_of
from ..checkpoints.directory import Directory
from ..checkpoints.start_log import with_ending
from ..checkpoints.status import status_of
from ..display import terminal
from ..display.outline import brief, outline_of, snapshot_outline
from ..display.runs import lowest_loss, run_rows
from ..display.terminal import Cell, counted, number, size
from ..errors import CorruptFile, some, span
from ..file import File, folder_files
from ..foreign.document import Document, is_tensor, name_filter, reporting, vocabularies
from ..foreign.formats import open_document
from ..format.loop_record import LoopRecord, Stage, read_loop, read_origins, trainer_of
from ..format.manifest import is_size
from ..format.tree import KeyPath, Sparse, distinct_tensors, name_of, walk
from . import options


def inspect(
    path: Annotated[
        str, options.path("PATH", "A file of any format, a run's or a model's directory.")
    ],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    stats: Annotated[
        bool,
        typer.Option("--stats", help="Read each tensor for its range, mean, norm, NaN and inf."),
    ] = False,
    filters: options.Filters = None,
    key: options.Keys = None,
    as_json: options.AsJson = False,
    base: options.Base = None,
) -> None:
    """Show what a checkpoint holds, and how its run stands."""
    keys, patterns = key or (), filters or ()
    with open_document(path, base=base) as document:
        tree = document.subtree(keys)
        name = os.path.basename(document.path)
        newest = with_ending(document.tree, path, name) if document.steps else document.tree
        loop = _loop_of(newest, document.path)
        origins = read_origins(document.tree, document.path)
        listed = tensors or stats or bool(filters)
        entries = _tensor_entries(tree, name_filter(patterns), stats) if listed or as_json else []
        summary = _summary(document, tree)
        summary["kept_weights"] = _kept_weights(path) if document.steps else None
        summary["origins"] = list(map(asdict, origins))
        summary["skipped_steps"] = _skipped_steps(document.tree) if loop else []
        resumes = CheckFiles(path).verdicts() if document.steps else []
        trainer = trainer_of(document.tree) if loop else None
        status = status_of(Directory(path), with_size=False) if loop and document.steps else None
        summary |= {"state": status and status.state, "cause": status and status.cause}
        if as_json:
            report = {"loop": loop and _loop_report(loop), "trainer": trainer, "resumes": resumes}
            terminal.print_json({**summary, **report, "tensors": entries})
            return
        _print_summary(summary)
        if loop is not None:
            terminal.line()
        rows = run_rows(loop, trainer, origins) if loop else []
        if status is not None and status.state not in ("finished", "unfinished"):
            cause = f": {status.cause}" if status.cause else ""
            rows.insert(1, ("state", f"{status.state} after step {status.step:,}{cause}"))
        terminal.fields([*rows, *_resume_rows(resumes)])
        terminal.line()
        if listed:
            _print_tensors(entries, stats)
        elif loop is not None and not key:
            terminal.table(snapshot_outline(tree))
        else:
            terminal.table(outline_of(tree))


def _loop_of(tree: Any, source: str) -> LoopRecord | None:
    record = read_loop(tree, source)
    try:
        return read_loop(tree, source, with_curves=True)
    except CorruptFile as error:
        terminal.note(f"The curve is left out. {error}")
        return record


def _summary(document: Document, tree: Any) -> dict[str, Any]:
    file, tensors = document.file, distinct_tensors(tree)
    lists = file.tensor_lists if file else ()
    return {
        "path": document.path,
        "format": document.format,
        "version": f"{file.version[0]}.{file.version[1]}" if file and file.version else None,
        "features": file.features if file else (),
        "size": document.size,
        "references": sorted({entry.location for entry in lists} - {""}),
        "base": document.base,
        "folder": _folder(file),
        "steps": document.steps,
        "tensor_count": len(tensors),
        "tensor_bytes": sum(tensor.nbytes for tensor in tensors),
        "elements": sum(tensor.nbytes // tensor.data_type.itemsize for tensor in tensors),
        "metadata": document.metadata,
        "vocabularies": [
            {
                "name": name_of(path),
                "size": leaf.size,
                "rule": leaf.rule,
                "special_tokens": leaf.special_tokens,
            }
            for leaf, path in vocabularies(tree).items()
        ],
    }


def _folder(file: File | None) -> dict[str, Any] | None:
    if (found := folder_files(file)) is None:
        return None
    sizes = {name: size for name, (size, _) in found.record.files.items()}
    return {"location": found.record.location or ".", "files": sizes}


def _kept_weights(run: str) -> dict[str, Any] | None:
    store, root = storage.locate(run)
    if not (files := kept.list_kept(store, root)):
        return None
    return {
        "steps": list(kept.by_step(files)),
        "bases": sum(one.base is None and not one.is_cut for one in files),
        "size": sum(kept.sizes_of(store, root, files)),
    }


def _skipped_steps(snapshot: Any) -> list[list[int]]:
    record = snapshot.get("resume")
    match record.get("skipped") if isinstance(record, dict) else None:
        case list(ranges):
            pairs = (one for one in ranges if type(one) is list and len(one) == 2)
            return [one for one in pairs if all(map(is_size, one))]
    return []


def _last(items: Sequence[object]) -> str:
    return ("…, " if len(items) > 8 else "") + ", ".join(map(str, items[-8:]))


def _print_summary(summary: dict[str, Any]) -> None:
    features = f", with {' and '.join(summary['features'])}" if summary["features"] else ""
    others = summary["references"]
    referred = f", and data in {counted(len(others), 'other file')}" if others else ""
    rows = [
        ("format", f"{summary['format']} {summary['version'] or ''}".strip() + features),
        ("on disk", size(summary["size"]) + referred),
    ]
    if folder := summary["folder"]:
        files = f"{counted(len(folder['files']), 'file')} in {size(sum(folder['files'].values()))}"
        rows.append(("folder", f"{folder['location']:.300}, with {files}"))
    if summary["base"] is not None:
        rows.append(("base", summary["base"][:300]))
    if count := summary["tensor_count"]:
        elements = counted(summary["elements"], "element")
        rows.append(("tensors", f"{count:,}, with {elements} in {size(summary['tensor_bytes'])}"))
    if steps := summary["steps"]:
        rows.append(("steps kept", _last(steps)))
    if found := summary["kept_weights"]:
        cost = f"{size(found['size'])}, with {counted(found['bases'], 'base')}"
        each = size(found["size"] // max(len(found["steps"]), 1))
        rows.append(
            ("weights kept", f"{counted(len(found['steps']), 'step')}: {_last(found['steps'])}")
        )
        rows.append(("", f"{cost}; {each} a step"))
    for origin in summary["origins"][-4:]:
        rows.append(
            ("started from", f"{origin['run']:.100}@{origin['step']} ({origin['path']:.300})")
        )
    if skipped := summary["skipped_steps"]:
        rows.append(("steps left out", _last([span(*ends) for ends in skipped])))
    for entry in summary["vocabularies"][:8]:
        special = f", special {brief(list(entry['special_tokens']))}"
        described = f"{counted(entry['size'], 'id')}, rule {entry['rule']}"
        where = f"{entry['name']}: " if entry["name"] else ""
        rows.append(
            ("vocabulary", where + described + (special if entry["special_tokens"] else ""))
        )
    metadata = list(summary["metadata"].items())
    for n, (key, value) in enumerate(metadata[:12]):
        is_file = isinstance(value, str) and "\n" in value and len(value) > 60
        shown = counted(value.count("\n"), "line") if is_file else brief(value)
        rows.append(("" if n else "metadata", f"{name_of((key,)):.80}: {shown}"))
    if len(metadata) > 12:
        rows.append(("", f"… {len(metadata) - 12:,} more"))
    terminal.line(Cell(summary["path"], "bold"))
    terminal.fields(rows)


def _loop_report(record: LoopRecord) -> dict[str, Any]:
    loop = record.progress
    best, phase = loop.best_phase, record.current_phase
    return {
        "kind": record.kind,
        "stage": loop.stage,
        "finished": loop.stage is Stage.FINISHED,
        "stop_reason": loop.stop_reason,
        "phase": phase.kind,
        "epoch": loop.epoch,
        "step": loop.step,
        "best_loss": lowest_loss(loop),
        "best_epoch": best and best.best_epoch,
        "number_of_averaged_models": phase.number_of_averaged_models,
        "skipped_steps": loop.skipped_steps,
        "final": loop.final and asdict(loop.final),
        "learning_curve": [{"phase": p.kind, **vars(row)} for p in loop.phases for row in p.points],
        "curve_by_step": record.by_step,
    }


def _resume_rows(resumes: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """The count of each outcome, the first difference, and the latest verdict."""
    if not resumes:
        return []
    counts = Counter(map(verdict_of, resumes))
    first = next((one for one in resumes[:-1] if one.get("verified") is False), None)
    shown = [str(one.get("message")) for one in (first, resumes[-1]) if one is not None]
    summed = ", ".join(f"{counts[word]:,} {word}" for word in VERDICT_WORDS if counts[word])
    return [("resumes", summed), *(("", message) for message in shown)]


def _tensor_entries(tree: Any, wanted: Callable[[str], bool], stats: bool) -> list[dict[str, Any]]:
    found: list[tuple[dict[str, Any], Any]] = []
    first_names: dict[Hashable, str] = {}
    for path, leaf in walk(tree):
        if is_tensor(leaf) or isinstance(leaf, Sparse):
            name = name_of(path)
            first = first_names.setdefault(leaf.identity, name) if is_tensor(leaf) else name
            if wanted(name):
                values = leaf.parts[-1] if isinstance(leaf, Sparse) else leaf
                found.append((_entry(path, leaf, None if first == name else first), values))
    if stats:
        from .numbers import statistics

        results: dict[Hashable, dict[str, Any]] = {}
        tensors = [tensor for _, tensor in found]
        with terminal.progress("Reading") as progress:
            for (entry, _), tensor in zip(found, reporting(tensors, progress), strict=True):
                if tensor.identity not in results:
                    results[tensor.identity] = asdict(statistics(tensor))
                entry["stats"] = results[tensor.identity]
    return [entry for entry, _ in found]


def _entry(path: KeyPath, leaf: Any, tied_to: str | None) -> dict[str, Any]:
    parts = leaf.parts if isinstance(leaf, Sparse) else [leaf]
    return {
        "name": name_of(path),
        "path": path,
        "dtype": parts[-1].data_type.name,
        "shape": leaf.dims,
        "layout": getattr(leaf, "layout", "dense"),
        "bytes": sum(part.nbytes for part in parts),
        "tied_to": tied_to,
    }


def _print_tensors(entries: list[dict[str, Any]], stats: bool) -> None:
    if not entries:
        terminal.line("No tensor matches.")
        return
    measures = ("min", "max", "mean", "norm", "nan", "inf") if stats else ()
    heads = [Cell(head, "dim") for head in ("name", "dtype", "shape")]
    rows = [[*heads, *(Cell(head, "dim", right=True) for head in ("size", *measures))]]
    for entry in entries:
        layout = "" if entry["layout"] == "dense" else f" {entry['layout']}"
        row = [Cell(entry["name"] or "(root)"), Cell(entry["dtype"] + layout, "cyan")]
        taken = "tied" if entry["tied_to"] is not None else size(entry["bytes"])
        row += [Cell(str(list(entry["shape"]))), Cell(taken, right=True)]
        for measure in measures:
            value = entry["stats"][measure]
            alarming = measure in ("nan", "inf") and value
            row.append(Cell(number(value), "red" if alarming else "", right=True))
        rows.append(row)
    terminal.table(rows, headed=True)
    if stats:
        bad = [entry["name"] for entry in entries if entry["stats"]["nan"] or entry["stats"]["inf"]]
        verdict = f"NaN or inf in {counted(len(bad), 'tensor')}: {some(bad, 3)}"
        terminal.line()
        terminal.line(Cell(verdict, "red") if bad else "No NaN or inf.")
