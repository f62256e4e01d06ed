"""Sphinx's settings."""

project = "alfbuf"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "results"]
html_theme = "furo"
html_title = "alfbuf"
html_static_path = ["_static"]
html_css_files = ["wide.css"]
html_show_copyright = False
default_role = "code"
myst_heading_anchors = 3
napoleon_use_ivar = True
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_default_options = {"members": True}
