"""Other programs' formats, each read as a lazy tree and written from one."""
