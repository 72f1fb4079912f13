"""Chunks of tensors on their way to and from storage, on several threads."""
