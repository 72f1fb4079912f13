"""Set up `.venv` in the clone and run something in it. Needs only Python.

python tools/dev.py demo [ARGUMENTS]        the demo
python tools/dev.py check [ARGUMENTS]       linter, type checker, import rules, manual and tests
python tools/dev.py docs                    the manual and its API reference, in build/manual
python tools/dev.py gpu [ARGUMENTS]         the tests and the benchmark for a GPU
python tools/dev.py oldest [ARGUMENTS]      tests with the oldest declared version of each library
python tools/dev.py s3 [ARGUMENTS]          the drills on S3, against moto and SeaweedFS
python tools/dev.py resumes [ARGUMENTS]     the drill of resumes, with third-party libraries
python tools/dev.py benchmark [ARGUMENTS]   the checkpoint benchmark and its chart
"""

import hashlib
import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
OLDEST = ROOT / "build" / "oldest"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(PROGRAMS / "python")
SPHINX = [PYTHON, "-m", "sphinx", "-q", "-E", "-W", "-c", "docs", ".", "build/manual"]
PYTEST = [PYTHON, "-m", "pytest", "-q", "-n", "auto", "--dist", "worksteal"]
NO_TESTS = 5  # pytest's exit status.
# The tests that depend most on other libraries.
ON_LIBRARIES = """
    cli convert distributed/test_dcp.py foreign format frameworks frozen restore runtime
    storage/remote vocabulary test_public_api.py loops/data loops/integrations loops/test_demo.py
    loops/test_listeners.py loops/snapshots/test_every_state.py
"""


def install(
    extra: str = "", environment: Path = ENVIRONMENT, constraints: str = "constraints.txt"
) -> str:
    """Install the project with one extra, unless it is installed from these very files.

    Returns the environment's Python.
    """
    python = str(environment / PROGRAMS.name / "python")
    inputs = ("pyproject.toml", "setup.py", constraints, "tensorstore_fmt/runtime/c/*")
    files = [file for pattern in inputs for file in sorted(ROOT.glob(pattern))]
    wanted = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    stamp = environment / f"installed-{extra or 'base'}"
    if stamp.exists() and stamp.read_text() == wanted:
        return python
    print(f"Setting up {environment}", flush=True)
    if not (environment / PROGRAMS.name).exists():
        venv.create(environment, with_pip=True)
    project = f".[{extra}]" if extra else "."
    # pip installs torch, so that it finds the build that the machine is set up for. uv takes a
    # fraction of pip's time for the rest.
    run(python, "-m", "pip", "install", "-q", "--no-compile", "-c", constraints, "torch", "uv")
    options = ("-q", "-c", constraints, "--reinstall-package", "tensorstore-fmt")
    run(python, "-m", "uv", "pip", "install", *options, "-e", project)
    stamp.write_text(wanted)
    return python


def pin_oldest() -> str:
    """Write constraints that allow only each lower bound in pyproject.toml, and return their path.

    A resolver's own "lowest" would pass over a bound that cannot be installed, without a word.
    """
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = project["dependencies"], *project["optional-dependencies"].values()
    bounds = (re.match(r"([\w.-]+)>=([\d.]+)", line) for group in groups for line in group)
    file = OLDEST.with_suffix(".txt")
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(f"{bound[1]}=={bound[2]}\n" for bound in bounds if bound))
    return file.relative_to(ROOT).as_posix()


def run(*command: str) -> None:
    if status := subprocess.call(command, cwd=ROOT):
        sys.exit(status)


def test(arguments: list[str]) -> None:
    """The tests for a GPU have a process of their own, since the emulated one changes torch."""
    passes = [[]] if "-m" in arguments else [[], ["-m", "gpu and not slow"]]
    statuses = {subprocess.call([*PYTEST, *marks, *arguments], cwd=ROOT) for marks in passes}
    sys.exit(max(statuses - {NO_TESTS}, key=abs, default=NO_TESTS))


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
                run(PYTHON, "-m", "tools.emulated_cuda.build")
            if building.returncode:
                sys.exit(building.returncode)
            test(arguments)
        case ["docs"]:
            install("docs")
            run(*SPHINX)
            print(f"Open {ROOT / 'build/manual/docs/index.html'}")
        case ["gpu", *arguments]:
            install("dev")
            tests = *PYTEST, "--maxprocesses=4", "-m", "gpu", *arguments
            status = subprocess.call(tests, cwd=ROOT)  # The table is of use after a failure too.
            run(PYTHON, "-m", "tools.emulated_cuda", "-m", "tools.benchmarks.gpu")
            sys.exit(status)
        case ["oldest", *arguments]:
            python = install("dev", OLDEST, pin_oldest())
            tests = [f"tests/{name}" for name in ON_LIBRARIES.split()]
            run(python, "-m", "pytest", "-q", *(arguments or tests))
        case ["s3", *arguments]:
            install("dev")
            run(PYTHON, "-m", "tools.drills.services", *arguments)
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
