"""A notebook as one page that needs no network and runs no script."""

import os
from pathlib import Path
from typing import Any

from markupsafe import Markup
from nbconvert import HTMLExporter
from pygments.formatters import HtmlFormatter

from diag.views import html, text

_NEEDS_SCRIPTS = ("application/vnd.jupyter.widget-view+json", "application/javascript")


def make_static(notebook: Any) -> None:
    """Leave each widget's picture in its place, and drop what progress lines left behind."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            for kind in _NEEDS_SCRIPTS:
                output.get("data", {}).pop(kind, None)
        if "outputs" in cell:
            cell.outputs = [
                each for each in cell.outputs if each.get("data") not in ({}, {"text/plain": ""})
            ]


def render(notebook: Any, folder: Path, title: str, failure: str) -> str:
    make_static(notebook)
    exporter = HTMLExporter(
        template_name="basic",
        embed_images=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
    body, _ = exporter.from_notebook_node(notebook, {"metadata": {"path": os.fspath(folder)}})
    light, dark = (
        Markup("\n".join(HtmlFormatter(style=style).get_token_style_defs(".highlight")))
        for style in ("default", "github-dark")
    )
    template = html.templates().get_template("notebook.html")
    return template.render(
        title=text.plain(title), body=Markup(body), failure=failure, light=light, dark=dark
    )


def index(entries: list[tuple[str, str, str, str]]) -> str:
    """`entries` holds each page's file name, title, first paragraph and failure."""
    return html.templates().get_template("index.html").render(entries=entries)
