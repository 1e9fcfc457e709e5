from gsyncinvoke import __version__

project = "gsyncinvoke"
release = __version__
extensions = ["sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
highlight_language = "text"
autodoc_member_order = "bysource"
default_role = "literal"
html_show_copyright = False
html_theme_options = {"page_width": "1100px"}
