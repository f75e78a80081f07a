"""The search behind `formula`. It is imported on first use, since SymPy and SciPy are slow to load."""
