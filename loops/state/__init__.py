"""What a snapshot holds, whichever loop it belongs to."""
