"""A guard that also appends each finding to a JSON Lines file, for a dashboard that follows many runs.

trainer = Trainer(..., callbacks=[FindingsLog("findings.jsonl")])
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainguard import Finding, TrainGuardCallback


class FindingsLog(TrainGuardCallback):
    def __init__(self, path: str | Path, **settings: Any) -> None:
        super().__init__(**settings)
        self.path = Path(path)

    def on_finding(self, finding: Finding) -> None:
        with self.path.open("a", encoding="utf-8") as log:
            log.write(json.dumps(asdict(finding)) + "\n")
