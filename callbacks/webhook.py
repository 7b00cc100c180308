"""A guard that also posts each warning and error to a webhook, as JSON with a `text` field that chat tools show.

trainer = Trainer(..., callbacks=[WebhookAlert(os.environ["ALERT_URL"])])

Findings may quote training text, so post them only where that text may go.
"""

import atexit
import json
import logging
import threading
import urllib.request
from dataclasses import asdict
from typing import Any

from trainguard import Finding, TrainGuardCallback

TIMEOUT_SECONDS = 3


class WebhookAlert(TrainGuardCallback):
    def __init__(self, url: str, **settings: Any) -> None:
        super().__init__(**settings)
        if not url.startswith(("http://", "https://")):
            raise ValueError("the webhook's address must start with http:// or https://")
        self.url = url

    def on_finding(self, finding: Finding) -> None:
        """Posts from a thread, so that a dead server never stalls training. At exit it gets a moment to finish."""
        if finding.severity != "note":
            sender = threading.Thread(target=self._post, args=(finding,), daemon=True)
            sender.start()
            atexit.register(sender.join, TIMEOUT_SECONDS)

    def _post(self, finding: Finding) -> None:
        text = f"trainguard {finding.severity}[{finding.rule}]: {finding.message}"
        body = json.dumps({"text": text, "finding": asdict(finding)}, default=str).encode()
        request = urllib.request.Request(self.url, body, {"Content-Type": "application/json"})
        try:
            urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS).close()
        except Exception as error:
            # The address often holds a secret, so it is left out.
            logging.getLogger("trainguard").warning("the webhook was not reached: %s", type(error).__name__)
