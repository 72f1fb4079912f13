"""Sphinx's settings. The source directory is the repository, so that links work on both."""

from tensorstore_fmt import __version__

project = "tensorstore-fmt"
release = __version__
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*.rst", "spec/**.md"]
exclude_patterns = [".*", "build", "runs"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
suppress_warnings = ["misc.highlighting_failure"]  # Pygments has no lexer for the one diagram.
default_role = "literal"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
html_theme = "furo"
html_title = f"{project} {release}"
html_copy_source = False
html_show_copyright = False
