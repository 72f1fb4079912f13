"""Writes small files and half-finished runs of every kind, which all later releases must resume.

    python -m tools.freeze tests/frozen/VERSION

Files that a release has written are never made again: a new version gets a new directory. The tests
build their expectations from the trees and the jobs in this package, so those may not change
either. That includes their names, by which a run knows its code.
"""
