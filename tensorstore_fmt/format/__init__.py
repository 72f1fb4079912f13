"""The rules of spec/format.md and spec/loop-state.md, as values and bytes. It does no I/O."""
