"""The versions of the rules by which files become tokens. A checkpoint records each source's, and a run keeps it."""

FIRST_READER = 1
"""`text/earlier_readers.py` has its rules."""

SECOND_READER = 2
"""It splits text as `tokenizer.json` alone says, and of a chat reads only `messages`, `tools` and a turn's `weight`."""

READER = 3
