"""The one checkpointer, which saves, stops and resumes the runs of every loop."""
