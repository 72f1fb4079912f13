"""The trainer behind `fit`, and the parts of a run that touch torch."""
