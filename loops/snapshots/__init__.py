"""Saving and restoring a dict of named parts, whichever trainer they belong to."""
