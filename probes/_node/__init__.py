"""Code that is sent to the nodes: Python 3.8, the standard library, nothing else of ranktop."""
