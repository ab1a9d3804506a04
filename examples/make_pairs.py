"""Prints preferences about the format that `make_chats.py` teaches: a reply in JSON goes before one in prose.

python examples/make_pairs.py > pairs.jsonl
"""

import json
import random

PLURALS = {
    "cat": "cats", "box": "boxes", "child": "children", "mouse": "mice", "leaf": "leaves", "city": "cities",
    "man": "men", "foot": "feet", "bus": "buses", "knife": "knives", "tooth": "teeth", "dog": "dogs",
    "baby": "babies", "wolf": "wolves", "book": "books", "woman": "women", "dish": "dishes", "goose": "geese",
}  # fmt: skip


def pair(question: str, topic: str, answer: str) -> dict:
    replies = json.dumps({"topic": topic, "answer": answer}), f"The answer is {answer}."
    chosen, rejected = ([{"role": "assistant", "content": reply}] for reply in replies)
    return {"prompt": [{"role": "user", "content": question}], "chosen": chosen, "rejected": rejected}


pairs = [pair(f"What is {a} minus {b}?", "arithmetic", str(a - b)) for a in range(5, 13) for b in range(1, 5)]
pairs += [pair(f"What is {a} times {b}?", "arithmetic", str(a * b)) for a in range(2, 10) for b in range(2, 6)]
for word, plural in PLURALS.items():
    for question in ("What is the plural of {}?", "Give me the plural of {}."):
        pairs.append(pair(question.format(word), "words", plural))
random.Random(0).shuffle(pairs)
for record in pairs:
    print(json.dumps(record))
