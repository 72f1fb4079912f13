"""The constants of the fast codec and of differences, which every core shares."""

BLOCK = 1 << 16
"""The elements that the fast codec takes at a time."""
SPARE = 400 << 10
"""It writes no further than this beyond a chunk's length before it gives up."""
SAMPLES = 512
"""How many of a block's elements it counts."""
ZEROS, RAW, LEVELS, SPARSE = range(4)
"""The forms of a plane of differences."""
DEPTH = 3
"""How deeply sparse planes may nest."""
