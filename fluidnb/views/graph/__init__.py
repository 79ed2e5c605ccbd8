"""Drawing a program: outline -> lanes -> layout -> scene -> SVG. No widget library is needed."""
