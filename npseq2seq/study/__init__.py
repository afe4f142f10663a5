"""One sentence followed through a model, and the ways to show it: text, a page and pictures."""
