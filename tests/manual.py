"""The code in the README and the manual. A block's first line names its file."""

from docutils.core import publish_doctree
from harness import ROOT


def write_code(sandbox, page):
    quiet = {"report_level": 5, "syntax_highlight": "none", "file_insertion_enabled": False}
    tree = publish_doctree((ROOT / page).read_text(), settings_overrides=quiet)
    blocks = tree.findall(lambda node: node.tagname == "literal_block")
    sources = [block.astext() for block in blocks if "python" in block["classes"]]
    return [sandbox.write(text.split("\n")[0].removeprefix("# "), text).name for text in sources]
