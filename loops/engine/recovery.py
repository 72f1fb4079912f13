"""What a run does about an error: explain a divergence, and go back to a snapshot if it may."""

from dataclasses import dataclass

from loops.engine.divergence import Replay
from loops.engine.host import FitHost
from loops.engine.skipping import in_words
from loops.engine.stages import Stages
from loops.errors import Diverged, notify
from loops.runtime.signals import StopSignal
from loops.snapshots.snapshotter import Resumed, Snapshotter


@dataclass
class Recoverer:
    """Applies the run's `Recovery`, and counts how often."""

    stages: Stages
    host: FitHost
    snapshotter: Snapshotter | None
    signals: StopSignal
    count: int = 0

    def recover(self, error: Exception) -> tuple[Resumed, bool]:
        """Gives the snapshot that the run is back at, and whether it leaves steps out from there.

        It raises the error if the run cannot go on.
        """
        stages, snapshotter, state = self.stages, self.snapshotter, self.stages.state
        recovery = state.arguments.recover
        transient = recovery is not None and isinstance(error, recovery.errors)
        gives_up = recovery is None or not transient or self.count == recovery.times
        failed = state.progress.step + (stages.rewind is not None or not stages.has_stepped)
        if isinstance(error, Diverged):
            if gives_up or (recovery is not None and recovery.skip_batches):
                replay = Replay(
                    state, self._restore, stages.turn, self.host.bad_parameters, self.signals
                )
                with stages.muted():
                    replay.explain(error, stages.rewind)
            failed = error.step or failed
            if snapshotter is not None and not transient:
                snapshotter.wait()
                path = snapshotter.directory.last_finite()
                last = f"The last good snapshot is {path}." if path else "There is no snapshot yet."
                error.args = (f"{error} {last}",)
                snapshotter.directory.abandon_after(max(failed - 1, 0))
        if recovery is None or snapshotter is None or gives_up:
            if recovery is not None and transient:
                error.add_note(f"The run has recovered {recovery.times} times, which is its limit.")
            raise error
        self.count, stages.rewind = self.count + 1, None
        skipped, at = -(-recovery.skip_batches // state.batches_a_step), None
        if skipped:
            snapshotter.check.conclude()  # No later step can be compared with an earlier attempt's.
            snapshotter.wait()
            steps = snapshotter.directory.steps()
            at = max(
                (one for one in steps if one <= failed - skipped), default=min(steps, default=None)
            )
        if (resumed := self._restore(at)) is None:
            raise error
        notice = (
            f"Recovering from {error!r} with {resumed.path} ({self.count} of {recovery.times})."
        )
        if skipped:
            first = max(failed - skipped, state.progress.step) + 1
            state.skips.add(first, first + skipped - 1)
            left_out = in_words([(first, first + skipped - 1)])
            notice += f" The data of these steps is left out: {left_out}."
        notify(notice)
        return resumed, bool(skipped)

    def _restore(self, at: int | None = None) -> Resumed | None:
        return self.host.go_on(self.snapshotter.restore(at) if self.snapshotter else None)
