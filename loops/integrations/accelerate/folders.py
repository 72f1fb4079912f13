"""The folders of `save_state`: which hold a checkpoint, whose it is, and which are removed."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

import tensorstore_fmt as tsf
from tensorstore_fmt.internal import RunDirectory


def numbered(parent: Path) -> list[Path]:
    return sorted(
        (one for one in parent.glob("checkpoint_*") if number_of(one) >= 0), key=number_of
    )


def remove(old: list[Path], parent: Path) -> None:
    """The folder with the last finite state stays, whatever the limit."""
    folders = reversed(numbered(parent) if old else [])
    for folder in set(old) - {next(filter(_is_finite, folders), None)}:
        # A kill must leave no part of it under its name.
        shutil.rmtree(removed := parent.with_name(f".{parent.name}.removed"), ignore_errors=True)
        shutil.rmtree(folder.rename(removed))


def expired(others: list[Path], limit: int) -> list[Path]:
    """Those of the other folders that go once a new one is committed."""
    kept = [one for one in reversed(others) if holds_checkpoint(one)][: max(limit - 1, 0)]
    return [one for one in others if one not in kept]


def _is_finite(folder: Path) -> bool:
    if not _has_snapshots(folder):
        return _is_stock(folder)
    return RunDirectory(folder, readonly=True).last_finite() is not None


def locate(location: str) -> Path:
    """A folder stays as it is, and `RUN@STEP` stands for a file."""
    path = Path(location).expanduser()
    if not path.exists():
        with suppress(FileNotFoundError), tsf.open(path) as file:
            return Path(file.path)
    return path


def number_of(folder: Path) -> int:
    found = re.fullmatch(r"checkpoint_([0-9]+)", folder.name)
    return int(found[1]) if found else -1


def _has_snapshots(folder: Path) -> bool:
    return folder.is_dir() and bool(tsf.Checkpoints(folder, readonly=True).steps())


def _is_stock(folder: Path) -> bool:
    is_whole = (folder / "random_states_0.pkl").exists() and not RunDirectory.is_saving(folder)
    return is_whole and not _has_snapshots(folder)


def is_for_the_stock_code(path: Path) -> bool:
    """Whether the stock class wrote this checkpoint, perhaps over one of ours."""
    return _is_stock(path) or _is_overwritten(path)


def _is_overwritten(path: Path) -> bool:
    if not path.is_dir() or RunDirectory.is_saving(path):
        return False
    with suppress(tsf.Error), tsf.open(path) as file:  # All ranks meet that error as they load.
        return RunDirectory.is_overwritten(file)
    return False


def set_aside(folder: Path) -> bool:
    """Scripts resume from the folder with the highest number, which must not stay a torn one."""
    stem = folder.name.rstrip("0123456789")
    others = (one for one in folder.parent.iterdir() if one.name.rstrip("0123456789") == stem)
    if stem == folder.name or RunDirectory.is_saving(folder):
        return False
    if not any(map(holds_checkpoint, others)):
        return False
    shutil.rmtree(torn := folder.with_name(f".{folder.name}.torn"), ignore_errors=True)
    folder.rename(torn)
    with suppress(OSError):  # It stays only for what the script has put there itself.
        torn.rmdir()
    return True


def settled(path: Path) -> Path:
    """Put back what a save that was killed had set aside. A live one is left alone."""
    if RunDirectory.is_saving(path):
        with suppress(tsf.Locked, OSError):
            RunDirectory(path).close()
    return path


def holds_checkpoint(path: Path) -> bool:
    return path.is_file() or _has_snapshots(path) or _is_stock(path)
