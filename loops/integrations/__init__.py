"""Exact resume inside other libraries' trainers: `transformers`, `lightning` and `accelerate`."""
