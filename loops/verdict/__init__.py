"""Whether a resume is exact: a record of steps, its comparison, and the likely cause."""
