"""Writes three small tasks for lm-evaluation-harness, one of each kind, to the folder `tasks`.

python examples/make_tasks.py
jaxmuon eval MODEL --tasks sums_choice,sums_text,sums_written --include-path tasks
"""

import json
from pathlib import Path

TASKS = {
    "sums_choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    },
    "sums_text": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} {{choices[0]}}",
        "metric_list": [{"metric": "bits_per_byte", "aggregation": "bits_per_byte", "higher_is_better": False}],
    },
    "sums_written": {
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 24},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


def record(a: int, b: int) -> dict:
    """The right answer comes first, in the form that `make_chats.py` teaches."""
    choices = [json.dumps({"topic": "arithmetic", "answer": str(a + b + error)}) for error in (0, 1, -1, 2)]
    return {"question": f"What is {a} plus {b}?", "choices": choices}


folder = Path("tasks").absolute()
folder.mkdir(exist_ok=True)
data = folder / "sums.jsonl"
data.write_text("".join(json.dumps(record(a, b)) + "\n" for a in range(6, 10) for b in range(1, 5)))
source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
for name, task in TASKS.items():
    (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | source | task, indent=2))  # JSON is YAML too.
