"""The Python half of each widget. The browser half is in the top-level `widgets/` folder."""
