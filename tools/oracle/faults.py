"""Silent faults to put into the product, each of which the generated set-ups must find."""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import loops
from loops.data.comparison import Comparison
from loops.data.epochs import EpochSetter
from loops.data.order import Order
from loops.data.stream import Loaded
from loops.engine import criteria, listeners
from loops.machine.transitions import Rules
from loops.runtime import ranks
from loops.runtime.modes import Modes
from loops.snapshots.curve import StepCurve
from tensorstore_fmt.internal import Score


def _patches(*targets):
    @contextmanager
    def patched():
        with ExitStack() as stack:
            for *where, replacement in targets:
                patch = mock.patch if len(where) == 1 else mock.patch.object
                stack.enter_context(patch(*where, replacement))
            yield

    return patched


def _any_evaluation_mode(self, trained):
    return {layer for layer, training in self._found.items() if not training}


def _always_set(self, epoch):
    if self.can_be_set:
        self.target.set_epoch(epoch)


def _by_torchrun_alone(launched_size=ranks.launched_size):
    is_joined = "TORCHELASTIC_RUN_ID" in os.environ or "RANK" not in os.environ
    return launched_size() if is_joined else 1


def _with_the_last_score(self, progress, final_weights=Rules.final_weights):
    loss = progress.phase.last_validation_loss
    return replace(final_weights(self, progress), score=loss and Score(loss))


def _a_step_late(self, step, values, add=StepCurve.add):
    add(self, step + 1, values)


_FIXED = property(lambda self: True, lambda self, value: None)

FAULTS = {
    "fit reseeds with 0": _patches((loops, "fit", partial(loops.fit, seed=0))),
    "the loader's seed is 0": _patches(
        (loops, "ResumableLoader", partial(loops.ResumableLoader, seed=0))
    ),
    "a pretrained backbone stays in evaluation mode": _patches(
        (Modes, "_frozen_beside", _any_evaluation_mode)
    ),
    "an observer changes the run": _patches(
        (listeners._Guard, "__call__", lambda self, observer, event: observer(event))
    ),
    "labels are never shifted": _patches(
        ("loops.engine.language._shifts_labels", lambda model, _: hasattr(model, "loss") or None)
    ),
    "a refilled buffer is not copied": _patches(
        ("loops.engine.batch_stream.copy_of", lambda batch: batch)
    ),
    "a sampler is drawn ahead": partial(mock.patch.object, Order, "is_fixed", _FIXED, create=True),
    "set_epoch is always called": _patches((EpochSetter, "__call__", _always_set)),
    "a resumed stream repeats its first epoch": _patches(
        (Loaded, "is_repeated", lambda self, now: True)
    ),
    "a pass goes on after a break": _patches(
        (loops.ResumableLoader, "_can_be_left", lambda self: False)
    ),
    "ranks that torchrun did not start train alone": _patches(
        (ranks, "launched_size", _by_torchrun_alone)
    ),
    "a stream is never divided": _patches((Comparison, "of_stream", lambda self: False)),
    "a rank's own data is divided again": _patches((Comparison, "of_indexed", lambda *_: True)),
    "padded batches are weighted by rows": _patches(
        (criteria._Means, "count_of", lambda self, mean: None if mean.isfinite() else 0)
    ),
    "a batch of weight 0 spoils the gradients": _patches(
        ("loops.engine.step._zero_gradients", lambda loss: nullcontext())
    ),
    "probabilities are taken for logits": _patches(
        (loops.metrics, "BinaryAccuracy", partial(loops.metrics.BinaryAccuracy, 0.0))
    ),
    "the final weights have the last validation's score": _patches(
        (Rules, "final_weights", _with_the_last_score)
    ),
    "the curve is a step late": _patches((StepCurve, "add", _a_step_late)),
}
