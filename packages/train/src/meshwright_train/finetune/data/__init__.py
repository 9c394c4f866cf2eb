"""From files to batches.

`files` finds a source's files, and `formats` reads their rows. `forms` makes a record of each row, and `documents` its
tokens, which `corpus` keeps on disk. A chat goes through `chats` on the way, which finds its prompts and replies.
`pieces` cuts those to length, `mixing` orders the sources' pieces, `packing`
joins them to rows, and `rows` gives the batches. `dataset` puts the steps after `corpus` together.
"""
