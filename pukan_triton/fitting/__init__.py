"""Carrying a function from one grid to another."""
