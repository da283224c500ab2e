"""The only code that touches a live framework, a driver or the running interpreter."""
