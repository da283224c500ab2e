"""Pure functions of a trace. Nothing here imports a probe, a framework or a view."""
