"""Prints chats that teach a format: the answer comes in JSON, with the question's topic.

python examples/make_chats.py > chats.jsonl
"""

import json
import random

CAPITALS = {
    "France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi",
    "Norway": "Oslo", "Greece": "Athens", "Cuba": "Havana", "Poland": "Warsaw", "Austria": "Vienna", "Iran": "Tehran",
}  # fmt: skip
OPPOSITES = {
    "hot": "cold", "up": "down", "fast": "slow", "early": "late", "open": "closed", "happy": "sad",
    "light": "dark", "wet": "dry", "full": "empty", "old": "new", "loud": "quiet", "high": "low",
}  # fmt: skip


def chat(question: str, topic: str, answer: str) -> dict:
    reply = json.dumps({"topic": topic, "answer": answer})
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]}


chats = [chat(f"What is {a} plus {b}?", "arithmetic", str(a + b)) for a in range(1, 6) for b in range(1, 5)]
for country, city in CAPITALS.items():
    for question in ("What is the capital of {}?", "Name the capital city of {}."):
        chats.append(chat(question.format(country), "geography", city))
for word, opposite in OPPOSITES.items():
    for question in ("What is the opposite of {}?", "Give me an antonym for {}."):
        chats.append(chat(question.format(word), "words", opposite))
random.Random(0).shuffle(chats)
for record in chats:
    print(json.dumps(record))
