"""Search without I/O. docs/search.md describes the whole; the modules, in the order to read them, are:

- `terms` and `query` turn a text and a query into keys.
- `entries` cuts messages into the pieces that the index lists.
- `pages` is the index's stored form, `segments` its lists of entries by key, and `batch` adds to both.
- `ranking` scores entries from the index alone, with `bitmaps`, and `passage` judges the best by their text.
"""
