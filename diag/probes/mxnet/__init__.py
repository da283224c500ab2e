"""The MXNet probe. docs/how-it-works.md describes it."""
