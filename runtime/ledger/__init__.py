"""The part of a checkpoint that code writes, with no model.

    events --extract--> Ledger --render--> text
                        (stored, and rolled forward by the next fold)

`extract` reads the newly folded events with the help of `steps` (what each call did), `errors` (why it failed),
`excerpts` (the gist of a text) and `names` and `sources` (which names matter, and where they belong). `budget` decides
what stays when not all of it fits, both in the stored ledger and on the page. `share` says how large the page is,
and `upgrade` reads a ledger that an earlier release stored.
"""
