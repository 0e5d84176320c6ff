"""Sphinx's settings: sphinx-build docs build/html"""

import ncclink

project, release = "ncclink", ncclink.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "literal"  # docstrings mark code with single backticks
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
maximum_signature_line_length = 100
