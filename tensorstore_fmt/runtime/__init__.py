"""Buffers and threads. Nothing here knows of tensors or files."""
