"""An audit's report as one self-contained web page."""

from leantensor.auditor.report.page.template import render_notebook, render_page

__all__ = ["render_notebook", "render_page"]
