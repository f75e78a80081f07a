"""The time to a given error: `fit`, `solve`, `formula` and the estimators beside their peers."""
