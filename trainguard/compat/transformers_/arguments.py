"""Builds training arguments as they would be in a launch of several processes."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import transformers


def with_world_size(processes: int) -> AbstractContextManager[Any]:
    return mock.patch.object(transformers.TrainingArguments, "world_size", processes)
