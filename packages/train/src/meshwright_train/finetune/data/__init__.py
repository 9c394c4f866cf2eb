"""The data pipeline, from files to batches.

1. `files` finds a source's files, and `formats` reads their examples: lines of JSON, rows of a table, and so on.
2. `columns` and `matching` find each example's row format among the `row_formats`, and `parsers` make a record of it:
   a text, a chat, ids, or answers.
3. `documents` tokenizes a record and gives it a loss mask. For a chat, `chats` first renders its prompts and replies.
4. `corpus` caches a source's documents on disk.
5. `pieces` cuts them to length, `mixing` interleaves the sources, and `packing` packs the pieces into sequences.
   `dataset` runs these three steps, and caches the result.
6. `batches` shuffles the sequences and collates them.

A chat's images follow the same way: `chat_images` finds them, `image_tokens` puts them through the model's processor
for their tokens, and `image_store` keeps where they are. They become pixels in each step.

Pairs and labelled examples stay whole: `example_dataset` takes the place of step 5, and `examples` that of step 6.

Messages to the user say "row" both for an example and for a sequence.
"""
