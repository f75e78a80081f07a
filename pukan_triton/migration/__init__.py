"""Models built on other KAN libraries: `accelerate` keeps their function, `convert` changes the method."""
