"""Tunes a model step by step, as an AutoTVM script would.

python examples/step_by_step.py MODEL.onnx OUT.so [TRIALS]
"""

import sys
from pathlib import Path

import luthier

model, library = sys.argv[1], Path(sys.argv[2])
trials = int(sys.argv[3]) if len(sys.argv) > 3 else 200
records = library.with_suffix(".records.jsonl")

tasks = luthier.extract_tasks(model, target="llvm")
for task in tasks:
    print(f"task {task.number}: {task.count} x {task}")


def show(trial):
    print(f"{trial.task}: {trial.failure or f'{trial.seconds * 1e6:.1f} us'}")


luthier.tune_tasks(
    tasks,
    tuner="xgb",
    trials=trials,  # for all the tasks together
    early_stopping=100,
    builder=luthier.Builder(timeout=10),
    runner=luthier.Runner(timeout=10),
    records=records,
    callbacks=[show],
)

result = luthier.compile(model, library, targets=["llvm"], records=[records])
print(f"built {result.library}: {result.tasks['tuned']} of {len(tasks)} tasks tuned")
