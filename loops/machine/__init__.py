"""The pure state machine of a run: its plans, its states and its transitions. It uses no torch."""
