"""Bringing models built on other KAN libraries over: `accelerate` keeps their function, `convert` changes the method."""
