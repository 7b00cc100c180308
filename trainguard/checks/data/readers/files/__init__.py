"""Data files as people save them: the run's own loader reads them, and what goes wrong is then explained."""
