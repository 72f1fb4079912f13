"""Real child processes that start in milliseconds, forked from a server that has torch loaded."""

import multiprocessing
import os

context = multiprocessing.get_context("forkserver")
# The first optimizer imports torch._dynamo, which takes longer than most tests.
PRELOADED = ["torch", "torch._dynamo", "pytest", "hypothesis", "loops.run"]
context.set_forkserver_preload(PRELOADED)


def start(function, *args):
    """Run a module-level function in a new process that leads its own process group."""
    process = context.Process(target=_lead, args=(function, args))
    process.start()
    return process


def _lead(function, args):
    os.setsid()
    # Loader workers must start as they do in a script, not through the fork server.
    multiprocessing.set_start_method("fork", force=True)
    function(*args)
