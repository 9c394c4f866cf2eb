"""The data pipeline, from files to batches.

1. `files` finds a source's files, and `formats` reads their examples: lines of JSON, rows of a table, and so on.
2. `columns` recognises each example's row format, and `row_formats` parses it into a record: a text, a chat or ids.
3. `documents` tokenizes a record and gives it a loss mask. For a chat, `chats` first renders its prompts and replies.
4. `corpus` caches a source's documents on disk.
5. `pieces` cuts them to length, `mixing` interleaves the sources, and `packing` packs the pieces into sequences.
   `dataset` runs these three steps, and caches the result.
6. `batches` shuffles the sequences and collates them.

Messages to the user say "row" both for an example and for a sequence.
"""
