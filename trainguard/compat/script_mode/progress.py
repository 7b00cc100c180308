"""A checked loop's progress bars, which will never advance (tqdm 4)."""

from tqdm.std import tqdm


def remove_bars() -> None:
    """They would be drawn into the report."""
    for bar in list(getattr(tqdm, "_instances", ())):
        bar.leave = False
        bar.close()
