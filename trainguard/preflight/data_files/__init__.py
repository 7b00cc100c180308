"""Data files as people save them: the run's own loader reads them, and what goes wrong is then explained."""

from trainguard.preflight.data_files.loaded import inspect_loaded
from trainguard.preflight.data_files.loading import Files, diagnosing, local_files

__all__ = ["Files", "diagnosing", "inspect_loaded", "local_files"]
