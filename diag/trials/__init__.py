"""Runs in fresh processes: one trial, the search for the largest batch, and exported models."""
