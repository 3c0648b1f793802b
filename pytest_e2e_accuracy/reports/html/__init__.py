"""The HTML report: one file that works offline."""

from pytest_e2e_accuracy.reports.html.page import write_html

__all__ = ["write_html"]
