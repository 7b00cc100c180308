"""A checked loop's progress bars, which will never advance (tqdm 4)."""

from tqdm.std import tqdm


def remove_bars() -> None:
    """Closes them, as they would be printed in the middle of the report."""
    for bar in list(getattr(tqdm, "_instances", ())):
        bar.leave = False
        bar.close()
