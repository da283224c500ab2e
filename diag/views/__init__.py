"""Text, HTML, charts, traces and widgets. They format what analysis has computed."""
