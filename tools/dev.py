"""Set up `.venv` in the clone and run something in it. Needs only Python.

python tools/dev.py demo [ARGUMENTS]        the demo
python tools/dev.py check [ARGUMENTS]       linter, type checker, import rules, manual and tests
python tools/dev.py docs                    the manual and its API reference, in build/manual
python tools/dev.py gpu [ARGUMENTS]         the tests that need a CUDA device
python tools/dev.py resumes [ARGUMENTS]     the drill of resumes, with third-party libraries
python tools/dev.py benchmark [ARGUMENTS]   the checkpoint benchmark and its chart
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(PROGRAMS / "python")
SPHINX = [PYTHON, "-m", "sphinx", "-q", "-E", "-W", "-c", "docs", ".", "build/manual"]


def install(extra: str = "") -> None:
    """Install the project with one extra, unless it is installed from these very files."""
    inputs = ("pyproject.toml", "setup.py", "constraints.txt", "tensorstore_fmt/runtime/c/*")
    files = [file for pattern in inputs for file in sorted(ROOT.glob(pattern))]
    wanted = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    stamp = ENVIRONMENT / f"installed-{extra or 'base'}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Setting up {ENVIRONMENT}", flush=True)
    if not PROGRAMS.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    project = f".[{extra}]" if extra else "."
    # pip installs torch, so that it finds the build that the machine is set up for. uv takes a
    # fraction of pip's time for the rest.
    run(
        PYTHON, "-m", "pip", "install", "-q", "--no-compile", "-c", "constraints.txt", "torch", "uv"
    )
    options = ("-q", "-c", "constraints.txt", "--reinstall-package", "tensorstore-fmt")
    run(PYTHON, "-m", "uv", "pip", "install", *options, "-e", project)
    stamp.write_text(wanted)


def run(*command: str) -> None:
    if status := subprocess.call(command, cwd=ROOT):
        sys.exit(status)


def become(*command: str) -> None:
    """Replace this process, so that signals reach the program itself."""
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def main() -> None:
    # The tests start many processes, and each would compile torch again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    match sys.argv[1:]:
        case ["demo", *arguments]:
            install()
            become(PYTHON, "-m", "loops.demo", *arguments)
        case ["check", *arguments]:
            install("dev")
            run(PYTHON, "-m", "ruff", "check", ".")
            run(PYTHON, "-m", "ruff", "format", "--check", ".")
            run(str(PROGRAMS / "lint-imports"))
            # mypy takes a minute on one core. The manual's build meanwhile also compiles most of
            # what the tests import.
            with subprocess.Popen(SPHINX, cwd=ROOT) as building:
                run(PYTHON, "-m", "mypy")
            if building.returncode:
                sys.exit(building.returncode)
            run(PYTHON, "-m", "pytest", "-q", "-n", "auto", "--dist", "worksteal", *arguments)
        case ["docs"]:
            install("docs")
            run(*SPHINX)
            print(f"Open {ROOT / 'build/manual/docs/index.html'}")
        case ["gpu", *arguments]:
            install("dev")
            run(PYTHON, "-m", "pytest", "-m", "gpu", *arguments)
        case ["resumes", *arguments]:
            install("drills")
            # Without torchvision, which loads only beside the build of torch that it was made for.
            run(PYTHON, "-m", "uv", "pip", "install", "-q", "--no-deps", "timm", "litdata")
            run(PYTHON, "-m", "tools.drills.resumes", *arguments)
        case ["benchmark", *arguments]:
            install("benchmark")
            run(PYTHON, "-m", "tools.benchmarks.checkpoints", *arguments)
        case _:
            print(__doc__, file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    main()
