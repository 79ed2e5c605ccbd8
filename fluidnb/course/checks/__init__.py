"""The criteria of the built-in lessons, a module for each notebook."""
