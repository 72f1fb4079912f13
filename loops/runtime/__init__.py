"""What a run needs of its process: random generators, signals, ranks and model wrappers."""
